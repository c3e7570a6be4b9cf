from typing import Any

from kiln_vllm.upstream import OpenAIServingResponses


class Responses(OpenAIServingResponses):
    async def create_responses(self, request: Any, raw_request: Any = None) -> Any:
        """vLLM takes null for these, and then fails as it makes the reply."""
        request.background, request.truncation = bool(request.background), request.truncation or "disabled"
        return await super().create_responses(request, raw_request)

    def _generate_with_builtin_tools(
        self, request_id: str, engine_input: Any, sampling_params: Any, **options: Any
    ) -> Any:
        """This API calls the engine's `generate` only from within its stream."""
        self.input_processor.check_early(engine_input, sampling_params, options)
        return super()._generate_with_builtin_tools(request_id, engine_input, sampling_params, **options)
