"""One task decodes every request's output, and vLLM stops the server if it raises."""

from typing import Any

from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import GenerationError, OutputProcessor, OutputProcessorOutput


class Outputs(OutputProcessor):
    def process_outputs(
        self, engine_core_outputs: list[Any], *args: Any, first_output_idx: int = 0, **options: Any
    ) -> Any:
        whole = OutputProcessorOutput(request_outputs=[], reqs_to_abort=[])
        for index, output in enumerate(engine_core_outputs, first_output_idx):
            try:
                one = super().process_outputs([output], *args, first_output_idx=index, **options)
            except Exception:
                logger.exception("Request %s failed while its output was decoded.", output.request_id)
                if state := self.request_states.get(output.request_id):
                    state.queue.put(GenerationError("The reply could not be decoded."))
                    self._finish_request(state)
                whole.reqs_to_abort.append(output.request_id)
            else:
                whole.request_outputs += one.request_outputs
                whole.reqs_to_abort += one.reqs_to_abort
        return whole
