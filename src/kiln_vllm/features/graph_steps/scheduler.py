"""Cut a prompt that is somewhat too long for a graph into steps that each have one.

A step with no graph runs every layer from Python, however few its tokens, and the requests that decode wait
for it. Up to a few thousand tokens the GPU is through two or three graphs sooner, and they decode in each.
"""

from itertools import chain, islice
from typing import Any

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import Scheduler

FEATURE = feature_of(__name__)
# Each step reads all the experts again, and a longer prompt keeps the GPU as busy as Python keeps the host.
MOST_STEPS, MOST_TOKENS = 3, 3072


class CuttingScheduler(Scheduler):
    max_num_scheduled_tokens: int
    graph = 0  # the tokens of the largest graph, if prompts are cut to it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, model = self.vllm_config, self.vllm_config.model_config
        uncut = model.is_multimodal_model or model.is_hybrid
        objection = "this model's prompts cannot be cut at every token" if uncut else None
        if FEATURE.can_run(config) and FEATURE.suits(objection):
            self.graph = config.compilation_config.max_prefill_cudagraph_capture_tokens
            FEATURE.report_active(f"steps of {self.graph} tokens")

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        whole = self.max_num_scheduled_tokens
        if self.graph and self._cutting_pays():
            self.max_num_scheduled_tokens = min(whole, self.graph)
        try:
            return super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens = whole

    def _cutting_pays(self) -> bool:
        decoding = prompts = 0
        for request in self.running:
            wanted = request.num_tokens_with_spec + request.num_output_placeholders
            if request.is_prefill_chunk:
                prompts += wanted - request.num_computed_tokens
            else:
                decoding += wanted - request.num_computed_tokens
        if not decoding:
            return False

        room = self.graph - decoding
        most = min(MOST_STEPS * room, MOST_TOKENS)
        places = max(0, self.max_num_active_reqs - len(self.running))
        for request in islice(chain(self.kv_holding_waiting, self._next_waiting_queue(False)), places):
            if prompts > most:
                break
            known = request.num_computed_tokens or self.kv_cache_manager.get_num_cached_tokens(request)
            prompts += request.num_tokens - known
        return room < prompts <= most
