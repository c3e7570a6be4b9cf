"""Cut a prompt that is somewhat too long for a graph into steps that each have one.

A step with no graph runs every layer from Python, however few its tokens, and the requests that decode wait
for it. Up to a few thousand tokens the GPU is through two or three graphs sooner, and they decode in each.
"""

from itertools import chain, islice
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.logger import init_logger

from kiln_vllm import switches

logger = init_logger("vllm.kiln.graph_steps")

SWITCH = "KILN_GRAPH_STEPS"
# Each step reads all the experts again, and a longer prompt keeps the GPU as busy as Python keeps the host.
MOST_STEPS, MOST_TOKENS = 3, 3072


def _obstacle(config: Any) -> str | None:
    graphs = config.compilation_config
    if (
        graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.NONE
        or not graphs.max_prefill_cudagraph_capture_tokens
    ):
        return "steps that hold a prompt have no graphs"
    if not config.scheduler_config.enable_chunked_prefill:
        return "chunked prefill is off"
    if config.model_config.is_multimodal_model or config.model_config.is_hybrid:
        return "this model's prompts cannot be cut at every token"
    return None


class StepBudget:
    """How many tokens vLLM's scheduler may put in its next step."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.graph = scheduler, 0
        if not switches.is_on(SWITCH):
            return
        if obstacle := _obstacle(scheduler.vllm_config):
            logger.warning_once("%s is set, but leaves the steps as they are: %s", SWITCH, obstacle)
            return
        self.graph = scheduler.vllm_config.compilation_config.max_prefill_cudagraph_capture_tokens
        logger.info_once("While requests decode, short prompts are cut into steps of %d tokens", self.graph)

    def tokens(self) -> int:
        whole: int = self.scheduler.max_num_scheduled_tokens
        return min(whole, self.graph) if self.graph and self._cutting_pays() else whole

    def _cutting_pays(self) -> bool:
        scheduler = self.scheduler
        decoding = prompts = 0
        for request in scheduler.running:
            wanted = request.num_tokens_with_spec + request.num_output_placeholders
            if request.is_prefill_chunk:
                prompts += wanted - request.num_computed_tokens
            else:
                decoding += wanted - request.num_computed_tokens
        if not decoding:
            return False

        room = self.graph - decoding
        most = min(MOST_STEPS * room, MOST_TOKENS)
        places = max(0, scheduler.max_num_active_reqs - len(scheduler.running))
        for request in islice(chain(scheduler.kv_holding_waiting, scheduler.waiting), places):
            if prompts > most:
                break
            known = request.num_computed_tokens or scheduler.kv_cache_manager.get_num_cached_tokens(request)
            prompts += request.num_tokens - known
        return room < prompts <= most
