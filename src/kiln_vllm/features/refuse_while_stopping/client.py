from http import HTTPStatus

from kiln_vllm.upstream import AsyncLLM, EngineDeadError, GracefulHTTPError


class Client(AsyncLLM):
    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        if self.engine_core.resources.stop_requested:
            raise GracefulHTTPError("The server is stopping.", HTTPStatus.SERVICE_UNAVAILABLE)
        super().check_admission(n, request_id)

    async def check_health(self) -> None:
        """A proxy then keeps new requests for the next server."""
        if self.engine_core.resources.stop_requested:
            raise EngineDeadError
        await super().check_health()
