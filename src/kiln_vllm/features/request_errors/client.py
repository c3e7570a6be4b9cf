from typing import Any

from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import AsyncLLM, VLLMError


class Client(AsyncLLM):
    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Any:
        self.input_processor.check_early(prompt, sampling_params, options)
        return super().generate(prompt, sampling_params, request_id, **options)

    async def add_request(self, request_id: str, *args: Any, **options: Any) -> Any:
        """vLLM turns an error that it does not expect into a 500 with no message, and logs nothing."""
        try:
            return await super().add_request(request_id, *args, **options)
        except Exception as error:
            if not isinstance(error, VLLMError):
                logger.exception("Request %s failed before it reached the engine.", request_id)
            raise

    async def scale_elastic_ep(self, new_data_parallel_size: int, drain_timeout: int = 300) -> None:
        """vLLM would first replace its metrics with those of that many engines."""
        if not self.vllm_config.parallel_config.enable_elastic_ep:
            raise ValueError("The server was not started with --enable-elastic-ep.")
        await super().scale_elastic_ep(new_data_parallel_size, drain_timeout)
