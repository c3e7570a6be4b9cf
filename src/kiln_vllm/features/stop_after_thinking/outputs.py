"""A detokenizer looks for no stop string in its first `min_tokens` tokens. Here those cover the thinking."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from kiln_vllm.upstream import OutputProcessor

_START, _END = "<think>", "</think>"


class Outputs(OutputProcessor):
    def __init__(self, tokenizer: Any, **options: Any) -> None:
        super().__init__(tokenizer, **options)
        vocabulary = tokenizer.get_vocab() if tokenizer else {}
        self._start, self._end = vocabulary.get(_START), vocabulary.get(_END)
        # The detokenizers of requests that may still be thinking, each with the request's own `min_tokens`.
        self._thinking: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def add_request(self, request: Any, *args: Any, **options: Any) -> None:
        super().add_request(request, *args, **options)
        # A raw completion has no reasoning parser, and so no thinking.
        is_parsed = request.reasoning_parser_kwargs is not None and self._end is not None
        if is_parsed and request.sampling_params.stop and not request.reasoning_ended:
            detokenizer = self.request_states[request.request_id].detokenizer
            self._thinking[detokenizer] = detokenizer.min_tokens
            last = request.prompt_token_ids[-2:] if request.prompt_token_ids else ()
            if self._start in last and self._end not in last:
                detokenizer.min_tokens = sys.maxsize

    def process_outputs(self, engine_core_outputs: list[Any], *args: Any, **options: Any) -> Any:
        for output in engine_core_outputs if self._thinking else ():
            state = self.request_states.get(output.request_id)
            if state and state.detokenizer and state.detokenizer in self._thinking:
                self._follow(state.detokenizer, output.new_token_ids)
        return super().process_outputs(engine_core_outputs, *args, **options)

    def _follow(self, detokenizer: Any, tokens: list[int]) -> None:
        written = detokenizer.num_output_tokens()
        if (
            not written and self._start in tokens[:1]
        ):  # some templates leave it to the model to open its thinking
            detokenizer.min_tokens = sys.maxsize
        if self._end in tokens and detokenizer.min_tokens == sys.maxsize:
            # A client that stops at the tag itself asks for the thinking alone.
            thought = written + tokens.index(self._end) + (_END not in detokenizer.stop)
            detokenizer.min_tokens = max(thought, self._thinking.pop(detokenizer))
