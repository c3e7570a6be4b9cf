from dataclasses import replace
from typing import Any

from kiln_vllm.upstream import HfRenderer

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Renderer(HfRenderer):
    def resolve_chat_params(self, chat_params: Any, **options: Any) -> Any:
        if not self._is_glm:
            return super().resolve_chat_params(chat_params, **options)
        # The request's own switch wins over its effort, and over the server's defaults.
        asked = replace(chat_params, chat_template_kwargs=_with_one_switch(chat_params.chat_template_kwargs))
        params = super().resolve_chat_params(asked, **options)
        variables = _with_one_switch(params.chat_template_kwargs)
        if (effort := variables.get("reasoning_effort")) in _EFFORTS:
            template = self._template(params)
            enough = (each for each in _EFFORTS[_EFFORTS.index(effort) :] if _knows(template, each))
            variables["reasoning_effort"] = next(enough, effort)
        return replace(params, chat_template_kwargs=variables)

    def render_messages(self, messages: list[Any], params: Any) -> Any:
        return super().render_messages(self._with_known_roles(messages, params), params)

    async def render_messages_async(self, messages: list[Any], params: Any) -> Any:
        return await super().render_messages_async(self._with_known_roles(messages, params), params)

    @property
    def _is_glm(self) -> bool:
        return self.tokenizer is not None and self.model_config.hf_config.model_type.startswith("glm")

    def _template(self, params: Any) -> str:
        return params.chat_template or self.resolve_chat_template() or ""

    def _with_known_roles(self, messages: list[Any], params: Any) -> list[Any]:
        """GLM's template takes a system message anywhere."""
        if not self._is_glm or _knows(self._template(params), "developer"):
            return messages
        return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def _knows(template: str, word: str) -> bool:
    return f"'{word}'" in template or f'"{word}"' in template


def _with_one_switch(variables: dict[str, Any]) -> dict[str, Any]:
    """The template reads `enable_thinking`. The parser reads `thinking` too, and thinks if either says so."""
    by_effort = False if variables.get("reasoning_effort") == "none" else None
    switches = (variables.get("enable_thinking"), variables.get("thinking"), by_effort)
    rest = {name: value for name, value in variables.items() if name not in ("enable_thinking", "thinking")}
    return rest | next(({"enable_thinking": bool(each)} for each in switches if each is not None), {})
