"""The generation config's `thinking_token_budget`, for each request that has none of its own."""

import functools
from typing import Any

from kiln_vllm.upstream import (
    AnthropicServingMessages,
    AsyncLLM,
    OpenAIServingChat,
    OpenAIServingChatBatch,
    OpenAIServingCompletion,
    OpenAIServingResponses,
)

_FIELD = "thinking_token_budget"
_UNLIMITED = -1


def default_budget(model_config: Any) -> int | None:
    saved = {} if model_config.generation_config == "vllm" else model_config.try_get_generation_config()
    budget = (saved | model_config.override_generation_config).get(_FIELD)
    if budget is not None and (type(budget) is not int or budget < _UNLIMITED):
        raise ValueError(
            f"The default `{_FIELD}` must be a non-negative integer, or -1 for unlimited, not {budget!r}."
        )
    return budget


class Client(AsyncLLM):
    def __init__(self, vllm_config: Any, *args: Any, **options: Any) -> None:
        default_budget(vllm_config.model_config)  # so that a typo is refused before the weights load
        super().__init__(vllm_config, *args, **options)


class _Serving:
    model_config: Any

    @functools.cached_property
    def _default_budget(self) -> int | None:
        return default_budget(self.model_config)

    async def _with_default(self, request: Any, raw_request: Any) -> Any:
        if self._default_budget is not None and getattr(request, _FIELD, None) is None:
            # vLLM stores both -1 and null as None, so only the body tells them apart.
            asked = (await raw_request.json()).get(_FIELD) if raw_request else None
            if asked != _UNLIMITED:
                setattr(request, _FIELD, self._default_budget)
        return request


class Chat(_Serving, OpenAIServingChat):
    async def create_chat_completion(self, request: Any, raw_request: Any = None) -> Any:
        return await super().create_chat_completion(
            await self._with_default(request, raw_request), raw_request
        )


class Messages(Chat, AnthropicServingMessages):
    pass


class Batch(_Serving, OpenAIServingChatBatch):
    async def create_batch_chat_completion(self, request: Any, raw_request: Any = None) -> Any:
        request = await self._with_default(request, raw_request)
        return await super().create_batch_chat_completion(request, raw_request)


class Completions(_Serving, OpenAIServingCompletion):
    async def create_completion(self, request: Any, raw_request: Any = None) -> Any:
        return await super().create_completion(await self._with_default(request, raw_request), raw_request)


class Responses(_Serving, OpenAIServingResponses):
    async def create_responses(self, request: Any, raw_request: Any = None) -> Any:
        return await super().create_responses(await self._with_default(request, raw_request), raw_request)
