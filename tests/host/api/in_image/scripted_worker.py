"""A worker for the hollow GPU that writes what a request's `vllm_xargs.script` says, and obeys grammars."""

import numpy as np
from vllm.v1.outputs import LogprobsTensors

from kiln_vllm.hollow_gpu.worker import WORD, HollowWorker, _fill


class ScriptedWorker(HollowWorker):
    def init_device(self):
        super().init_device()
        self.scripts, self.chosen, self.newest = {}, {}, (None, None)
        sample, to_host = self.model_runner.sample, LogprobsTensors.to_cpu_nonblocking

        def sample_the_script(hidden_states, batch, grammar):
            output, *counts = sample(hidden_states, batch, grammar)
            tokens = np.array(list(self._next_tokens(batch, grammar)))
            _fill(output.sampled_token_ids, tokens[:, None])
            if scores := output.logprobs_tensors:
                named = np.tile(tokens[:, None], scores.logprob_token_ids.shape[1])
                for row, name in zip(named, batch.req_ids, strict=True):
                    row[1 : 1 + len(self.chosen[name])] = self.chosen[name]
                self.newest = scores, np.repeat(named, np.diff(batch.cu_num_logits_np), axis=0)
            return output, *counts

        def name_the_tokens(tensors):
            on_host = to_host(tensors)
            if tensors is self.newest[0]:
                _fill(on_host.logprob_token_ids, self.newest[1])
            return on_host

        self.model_runner.sample = sample_the_script
        LogprobsTensors.to_cpu_nonblocking = name_the_tokens

    def execute_model(self, scheduler_output):
        for name in scheduler_output.finished_req_ids:
            self.scripts.pop(name, None)
            self.chosen.pop(name, None)
        for request in scheduler_output.scheduled_new_reqs:
            asked = request.sampling_params.extra_args or {}
            self.chosen[request.req_id] = request.sampling_params.logprob_token_ids or []
            self.scripts.setdefault(request.req_id, iter(asked.get("script", ())))
            if "show_prompt" in asked:
                print("prompt:", list(map(int, request.prompt_token_ids)), flush=True)
        return super().execute_model(scheduler_output)

    def _next_tokens(self, batch, grammar):
        names = grammar.structured_output_request_ids if grammar else ()
        # Each request has as many rows, of which the first is for its next token.
        masks = dict(zip(names, np.split(grammar.grammar_bitmask, len(names)), strict=True)) if names else {}
        is_due = batch.num_computed_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
        for name, due in zip(batch.req_ids, is_due, strict=True):
            token = next(self.scripts.get(name, iter(())), WORD) if due else WORD
            if name in masks and not masks[name][0, token // 32] >> token % 32 & 1:
                token = np.unpackbits(masks[name][0].view(np.uint8), bitorder="little").argmax()
            yield token
