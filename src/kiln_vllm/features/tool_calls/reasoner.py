"""Tell the engine where GLM's thinking ends, which is where a grammar starts to bind.

vLLM ends it at `<tool_call>` too. A model that only mentions the tag is then made to write a call, and
cannot go on to decide against it. Here only `</think>` ends it.
"""

from collections.abc import Sequence
from typing import Any

from kiln_vllm.features.tool_calls.grammar import is_best_effort
from kiln_vllm.upstream import Glm47MoeParserReasoningAdapter, ReasoningEnd


class Reasoner(Glm47MoeParserReasoningAdapter):
    def find_reasoning_end(self, token_ids: Sequence[int]) -> Any:
        ends = self.reasoning_end_token_ids - self.implicit_reasoning_end_token_ids
        if not ends:
            return super().find_reasoning_end(token_ids)
        offset = next((at for at, token in enumerate(token_ids) if token in ends), len(token_ids))
        return ReasoningEnd(offset, False)


def must_close_thinking(reasoner: object, request: Any) -> bool:
    """Whether `<tool_call>` is barred from the thinking, where a call would escape a promised grammar."""
    if not isinstance(reasoner, Reasoner):
        return False
    grammar = request.params.structural_tag
    return grammar is None or not is_best_effort(grammar)
