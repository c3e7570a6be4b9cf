"""Check a request in the API server, where a refusal is a 400."""

import re
from typing import Any

from kiln_vllm.features.request_errors import bounds
from kiln_vllm.upstream import InputProcessor, RequestOutputKind, SamplingParams, VLLMValidationError

# In float32 a smaller one may be 0, which keeps no token. Both mean the likeliest token alone.
_LEAST_TOP_P = 1e-9


class Inputs(InputProcessor):
    def process_inputs(self, request_id: str, prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        try:
            request = super().process_inputs(request_id, prompt, params, *args, **options)
        except (ValueError, OverflowError) as error:  # which the engine's client would make a 500
            raise VLLMValidationError(str(error)) from error
        bounds.check_encodable("priority", request.priority)
        if (sampling := request.sampling_params) is not None:
            sampling.top_p = max(sampling.top_p, _LEAST_TOP_P)
            bounds.check(sampling, self._count_own_stop_tokens(), self.model_config.max_model_len)
        return request

    def check_early(self, prompt: Any, params: Any, options: dict[str, Any]) -> None:
        """Raise now what `generate` would raise only once a stream has its status 200."""
        bounds.check_encodable("chat_template_kwargs", options.get("reasoning_parser_kwargs"))
        if params.output_kind == RequestOutputKind.DELTA and isinstance(prompt, dict) and "type" in prompt:
            passed = {name: options[name] for name in options.keys() & {"priority", "data_parallel_rank"}}
            self.process_inputs("", prompt, params, ("generate",), **passed)

    def _validate_params(self, params: Any, supported_tasks: Any) -> Any:
        """Only once, since it parses the request's grammar in the event loop."""
        if not isinstance(params, SamplingParams):
            return super()._validate_params(params, supported_tasks)
        if not hasattr(params, "kiln_verdict"):
            try:
                params.kiln_verdict = super()._validate_params(params, supported_tasks)
            except VLLMValidationError as error:
                if getattr(params.structured_outputs, "structural_tag", None):
                    _name_the_grammars_fault(error)
                raise
        return params.kiln_verdict

    def _count_own_stop_tokens(self) -> int:
        own = self.generation_config_fields.get("eos_token_id")
        return len({*(own if isinstance(own, list) else [own]), self.renderer.get_eos_token_id()} - {None})


def _name_the_grammars_fault(error: BaseException) -> None:
    """vLLM tries a second compiler after xgrammar, and reports only that it lacks a key named 'triggers'."""
    while error.__context__:
        error = error.__context__
    if isinstance(error, RuntimeError):
        cause = re.sub(r"^\[.*?\] \S+: ", "", str(error)).strip()  # without xgrammar's time and source line
        raise VLLMValidationError(
            f"A strict tool's schema or a structural tag is not valid: {cause}"
        ) from None
