"""Keep vLLM's APIs from reporting a call as whole when a stop string has cut it off."""

import json
from collections.abc import AsyncIterator
from typing import Any

from kiln_vllm.upstream import (
    AnthropicServingMessages,
    OnlineDerenderer,
    OpenAIServingChat,
    OpenAIServingResponses,
)


def _is_unfinished(arguments: object) -> bool:
    if not isinstance(arguments, str):
        return False
    try:
        json.loads(arguments)
    except ValueError:
        return True
    return False


def _finish_reason(message: Any, reason: str) -> str:
    is_cut_off = reason == "tool_calls" and _is_unfinished(message.tool_calls[-1].function.arguments)
    return "stop" if is_cut_off else reason


def _correct(choices: list[Any]) -> None:
    for choice in choices:
        choice.finish_reason = _finish_reason(choice.message, choice.finish_reason)


class Chat(OpenAIServingChat):
    async def chat_completion_full_generator(self, *args: Any, **options: Any) -> Any:
        response = await super().chat_completion_full_generator(*args, **options)
        _correct(getattr(response, "choices", []))
        return response


class Messages(AnthropicServingMessages):
    async def render_chat_request(self, request: Any, *args: Any, **options: Any) -> Any:
        """A request to count tokens has no field for its client's salt, so its grammar must not be kept."""
        if options.get("skip_mm_cache"):
            request.kiln_only_counts = True
        return await super().render_chat_request(request, *args, **options)

    def messages_full_converter(self, generator: Any) -> Any:
        """A call that was cut off has no object to give as its `input`, so it is left out."""
        [choice] = generator.choices
        calls = choice.message.tool_calls
        if not calls or not _is_unfinished(calls[-1].function.arguments):
            return super().messages_full_converter(generator)
        calls.pop()
        choice.finish_reason = "stop" if choice.finish_reason == "tool_calls" else choice.finish_reason
        result = super().messages_full_converter(generator)
        if isinstance(choice.stop_reason, str):
            result.stop_reason, result.stop_sequence = "stop_sequence", choice.stop_reason
        return result


class Responses(OpenAIServingResponses):
    async def responses_full_generator(
        self,
        request: Any,
        sampling_params: Any,
        result_generator: Any,
        context: Any,
        *args: Any,
        **options: Any,
    ) -> Any:
        response = await super().responses_full_generator(
            request, sampling_params, result_generator, context, *args, **options
        )
        is_cut_off = getattr(context.response_parser, "tool_call_cut_off", False)
        if is_cut_off and getattr(response, "status", None) == "completed":
            # This API has no reason that means a stop string, so `incomplete_details` stays empty.
            response.status = "incomplete"
            for item in response.output:
                _mark_if_unfinished(item)
        return response

    async def _process_simple_streaming_events(self, *args: Any) -> AsyncIterator[Any]:
        async for event in super()._process_simple_streaming_events(*args):
            if event.type == "response.output_item.done":
                _mark_if_unfinished(event.item)
            yield event


def _mark_if_unfinished(item: Any) -> None:
    if _is_unfinished(getattr(item, "arguments", None)):
        item.status = "incomplete"


class Derenderer(OnlineDerenderer):
    async def derender_chat(self, *args: Any, **options: Any) -> Any:
        choices, *rest = await super().derender_chat(*args, **options)
        _correct(choices)
        return choices, *rest

    async def derender_text_choices(self, *args: Any, **options: Any) -> Any:
        results, usage = await super().derender_text_choices(*args, **options)
        return [(message, _finish_reason(message, reason)) for message, reason in results], usage
