"""The scanner as vLLM's parser, for `--tool-call-parser glm47` and `glm45`."""

import itertools
from collections.abc import Sequence
from typing import Any

from kiln_vllm.features.tool_calls import grammar
from kiln_vllm.features.tool_calls.events import Event
from kiln_vllm.features.tool_calls.markup import CALL_END, THINK, Ending
from kiln_vllm.features.tool_calls.scanner import Scanner
from kiln_vllm.plugin.salted_cache import SaltedCache
from kiln_vllm.upstream import (
    GLM_TURN_BOUNDARIES,
    ChatCompletionRequest,
    ChatCompletionToolsParam,
    DelegatingParser,
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
    ResponsesRequest,
    StructuredOutputsParams,
    TokenizerLike,
    Tool,
    iter_response_function_tool_info,
    make_tool_call_id,
    record_tool_parser_invocation,
)

_NAMES = ("glm45", "glm47")
_GRAMMARS = SaltedCache[str](mib=32)


def parser_for(tool_parser: str | None, reasoning_parser: str | None) -> type:
    """The base class for a pair of vLLM's parser names."""
    is_glm = tool_parser in _NAMES and (not reasoning_parser or reasoning_parser in _NAMES)
    return GlmParser if is_glm else DelegatingParser


class GlmParser(DelegatingParser):
    tool_call_cut_off = False
    """Whether the last parse left the last call's arguments unfinished."""

    def __init__(
        self, tokenizer: TokenizerLike, tools: list[Tool] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(tokenizer, tools, *args, **kwargs)
        self._tools = tools
        self._may_think = (
            self.reasoning_parser is not None and self.reasoning_parser.reasoning_end_str is not None
        )
        self._prompt_ends_thinking = False
        self._scanner: Scanner | None = None
        self._is_streaming = False
        self._calls = 0
        self._last_token: int | None = None

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._prompt_ends_thinking = self.is_reasoning_end(prompt_token_ids)

    def _apply_structural_tag(self, request: ChatCompletionRequest | ResponsesRequest) -> Any:
        """An agent sends the same tools on each turn, so their grammar is kept."""
        clients_own = request.extract_structured_outputs()
        asked = request.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"})
        key = repr((type(request), self.tool_strict_level, asked))
        if clients_own is None and (tag := _GRAMMARS.get(request.cache_salt, key)):
            request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
            setattr(request, "text" if isinstance(request, ResponsesRequest) else "response_format", None)
            return request
        request = super()._apply_structural_tag(request)
        if (outputs := request.extract_structured_outputs()) != clients_own:
            outputs.structural_tag = grammar.loosen(outputs.structural_tag)
            if clients_own is None and not hasattr(request, "kiln_only_counts"):
                _GRAMMARS.put(request.cache_salt, key, outputs.structural_tag)
        return request

    def parse(
        self,
        model_output: str,
        request: ChatCompletionRequest | ResponsesRequest,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        self._start(request)
        message = self._feed(model_output, model_output_token_ids, request, finished=True)
        calls = [
            FunctionCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
            for call in message.tool_calls
        ]
        record_tool_parser_invocation(is_tool_called=bool(calls), is_streaming=False, request=request)
        return message.reasoning, message.content, calls or None

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: ChatCompletionRequest | ResponsesRequest,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if not self._is_streaming:
            self._is_streaming = True
            if prompt_token_ids is not None:
                self.set_prompt_token_ids(prompt_token_ids)
            self._start(request)
        message = self._feed(delta_text, delta_token_ids, request, finished)
        if not self._is_thinking:
            record_tool_parser_invocation(
                is_tool_called=bool(message.tool_calls), is_streaming=True, request=request
            )
        if not request.include_reasoning:
            message.reasoning = None
        # Only fields that are set are sent.
        fields = {name: value for name, value in message if value}
        return DeltaMessage(**fields) if fields else None

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """The tokens before the tag that ended the thinking."""
        if self._scanner is None:
            return int(super().count_reasoning_tokens(token_ids))
        if not self._starts_in_thinking or not token_ids:
            return 0
        end = len(token_ids) - self._ends_turn(token_ids[-1])
        if self._scanner.thinking.ended_by:
            tag, earlier = self._scanner.thinking.ended_by
            token = self.model_tokenizer.convert_tokens_to_ids(tag)
            places = (at for at, each in enumerate(token_ids) if each == token)
            end = next(itertools.islice(places, earlier, None), end)
        return end - int(token_ids[0] == self.model_tokenizer.convert_tokens_to_ids(THINK))

    @property
    def _starts_in_thinking(self) -> bool:
        return self._may_think and not self._prompt_ends_thinking

    @property
    def _is_thinking(self) -> bool:
        return self._starts_in_thinking and not (self._scanner and self._scanner.thinking.ended_by)

    def _start(self, request: ChatCompletionRequest | ResponsesRequest) -> None:
        self._calls, self._last_token = 0, None
        self._scanner = Scanner(
            _schemas_by_name(request.tools or self._tools or []),
            in_thinking=self._starts_in_thinking,
            answers_in_json=_answers_in_json(request),
            special_tokens=getattr(self.model_tokenizer, "all_special_tokens", ()),
        )

    def _feed(
        self,
        text: str,
        token_ids: Sequence[int],
        request: ChatCompletionRequest | ResponsesRequest,
        finished: bool,
    ) -> DeltaMessage:
        assert self._scanner is not None
        self._last_token = token_ids[-1] if token_ids else self._last_token
        events = self._scanner.feed(text, self._ending(request) if finished else None)
        if request.tool_choice == "none":
            events = [event for event in events if event[0] in ("reasoning", "content")]
        message = _message(events, self._calls)
        self._calls += sum(kind == "name" for kind, _ in events)
        self.tool_call_cut_off = finished and self._calls > 0 and self._scanner.call_is_open
        return message

    def _ending(self, request: ChatCompletionRequest | ResponsesRequest) -> Ending:
        """By the last token. vLLM passes it even where it leaves its text out, as it does a stop's."""
        if self._last_token is None:
            return Ending.UNKNOWN
        if self._ends_turn(self._last_token):
            return Ending.FINISHED
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or ()
        is_stop = CALL_END in stops or self._last_token in (request.stop_token_ids or ())
        is_left_out = is_stop and not request.include_stop_str_in_output
        lacks_call_end = is_left_out and self.model_tokenizer.decode([self._last_token]) == CALL_END
        return Ending.UNKNOWN if lacks_call_end else Ending.CUT_OFF

    def _ends_turn(self, token_id: int) -> bool:
        tokenizer = self.model_tokenizer
        return bool(token_id == tokenizer.eos_token_id or tokenizer.decode([token_id]) in GLM_TURN_BOUNDARIES)


def _schemas_by_name(tools: list[Tool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for tool in tools:
        if isinstance(tool, ChatCompletionToolsParam):
            functions = [(tool.function.name, tool.function.parameters)]
        else:
            functions = iter_response_function_tool_info(tool)
        for name, parameters in functions:
            if name:
                found.setdefault(name, parameters)
    return found


def _answers_in_json(request: ChatCompletionRequest | ResponsesRequest) -> bool:
    outputs = request.extract_structured_outputs()
    if outputs is None:
        return False
    if outputs.structural_tag is not None:
        return grammar.offers_json(outputs.structural_tag)
    return bool(outputs.json is not None or outputs.json_object)


def _message(events: list[Event], calls_before: int) -> DeltaMessage:
    texts: dict[str, list[str]] = {"reasoning": [], "content": []}
    # The first entry continues the call that an earlier delta began.
    calls: list[tuple[str | None, list[str]]] = [(None, [])]
    for kind, text in events:
        if kind == "name":
            calls.append((text, []))
        else:
            (calls[-1][1] if kind == "arguments" else texts[kind]).append(text)
    return DeltaMessage(
        reasoning="".join(texts["reasoning"]) or None,
        content="".join(texts["content"]) or None,
        tool_calls=[
            _call_delta(index, name, "".join(arguments))
            for index, (name, arguments) in enumerate(calls, calls_before - 1)
            if arguments
        ],
    )


def _call_delta(index: int, name: str | None, arguments: str) -> DeltaToolCall:
    if name is None:
        return DeltaToolCall(index=index, function=DeltaFunctionCall(arguments=arguments))
    function = DeltaFunctionCall(name=name, arguments=arguments)
    return DeltaToolCall(index=index, id=make_tool_call_id(), type="function", function=function)
