"""Check a request in the API server, where a refusal is a 400."""

from typing import Any

from kiln_vllm.features.request_errors import bounds
from kiln_vllm.features.request_errors.grammars import Grammars
from kiln_vllm.upstream import InputProcessor, RequestOutputKind, SamplingParams, VLLMValidationError

# In float32 a smaller one may be 0, which keeps no token. Both mean the likeliest token alone.
_LEAST_TOP_P = 1e-9
_CHECKED = "kiln_checked_tokens"


class Inputs(InputProcessor):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._grammars = Grammars()

    def process_inputs(self, request_id: str, prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        if isinstance(params, SamplingParams):
            params.kiln_salt = prompt.get("cache_salt") if isinstance(prompt, dict) else None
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
            prompt[_CHECKED] = prompt.get("prompt_token_ids")

    def _validate_model_inputs(self, encoder_input: Any, decoder_input: Any) -> None:
        """This reads every token, so it does not repeat what `check_early` has just done."""
        checked = decoder_input.pop(_CHECKED, None)
        if checked is None or checked is not decoder_input["prompt_token_ids"]:
            super()._validate_model_inputs(encoder_input, decoder_input)

    def _validate_params(self, params: Any, supported_tasks: Any) -> Any:
        """Only once, since it parses the request's grammar in the event loop."""
        if not isinstance(params, SamplingParams):
            return super()._validate_params(params, supported_tasks)
        if not hasattr(params, "kiln_verdict"):
            with self._grammars.checking(params.structured_outputs, params.kiln_salt):
                params.kiln_verdict = super()._validate_params(params, supported_tasks)
        return params.kiln_verdict

    def _count_own_stop_tokens(self) -> int:
        own = self.generation_config_fields.get("eos_token_id")
        return len({*(own if isinstance(own, list) else [own]), self.renderer.get_eos_token_id()} - {None})
