"""Mark all that a client gives the chat template, so that only the template writes control tokens."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kiln_vllm.features.plain_text.marking import Marker
from kiln_vllm.upstream import HfRenderer, VLLMValidationError


class Renderer(HfRenderer):
    _marker: Marker

    def _prepare_tokenizer(self, tokenizer: Any) -> None:
        self._marker = Marker(tokenizer)
        super()._prepare_tokenizer(tokenizer)

    def render_messages(self, messages: list[Any], params: Any) -> Any:
        conversation, prompt = super().render_messages(*self._marked(messages, params))
        return self._marker.unmarked(conversation), prompt

    async def render_messages_async(self, messages: list[Any], params: Any) -> Any:
        conversation, prompt = await super().render_messages_async(*self._marked(messages, params))
        return self._marker.unmarked(conversation), prompt

    def process_for_engine(self, prompt: Any, *args: Any, **options: Any) -> Any:
        return super().process_for_engine(self._as_written(prompt), *args, **options)

    async def process_for_engine_async(self, prompt: Any, *args: Any, **options: Any) -> Any:
        return await super().process_for_engine_async(self._as_written(prompt), *args, **options)

    def _as_written(self, prompt: dict[str, Any]) -> dict[str, Any]:
        """The prompt has its tokens by now. Its text is only logged, or returned to the client."""
        return prompt | {"prompt": self._marker.unmarked(prompt["prompt"])} if "prompt" in prompt else prompt

    def _marked(self, messages: list[Any], params: Any) -> tuple[list[Any], Any]:
        self.get_tokenizer()  # which says so, if the server has none
        variables = {
            name: value if name == "chat_template" else self._marker.marked(value)
            for name, value in params.chat_template_kwargs.items()
        }
        return list(map(self._marked_message, messages)), replace(params, chat_template_kwargs=variables)

    def _marked_message(self, message: object) -> dict[str, Any]:
        if not isinstance(message, dict):  # the API's schema admits gpt-oss's own kind too
            raise VLLMValidationError("Each message must have a role.", parameter="messages")
        # pydantic gives some arrays as iterators.
        message = {key: list(each) if isinstance(each, Iterator) else each for key, each in message.items()}
        marked = self._marker.marked(message)
        # vLLM would decode a call's arguments after the marking, and JSON can spell `<` as an escape.
        for call in marked.get("tool_calls") or ():
            function = call.get("function") if isinstance(call, dict) else None
            if isinstance(function, dict) and isinstance(function.get("arguments"), str):
                function["arguments"] = self._marked_arguments(function["arguments"])
        return marked

    def _marked_arguments(self, text: str) -> Any:
        """As in vLLM, arguments that cannot be read are none."""
        try:
            arguments = json.loads(text)
            return self._marker.marked(arguments) if isinstance(arguments, dict) else {}
        except (ValueError, RecursionError):
            return {}
