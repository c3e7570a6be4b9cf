"""Ask the engine a question every second, by the way that a request takes.

It passes the thread that reads requests, the loop that steps and the thread that sends outputs. The loop
answers between two steps, so a long prompt or a full queue delays it by one step at most.
"""

import asyncio
import os
from typing import Any

from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import AsyncLLM, EngineDeadError

_VARIABLE = "KILN_ENGINE_STALL_SECONDS"
_SECONDS = 60
_STALLS_UNTIL_DEAD = 5


class Client(AsyncLLM):
    _heartbeat: "asyncio.Task[None] | None" = None
    _silent_seconds = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        self._stall_seconds = int(os.environ.get(_VARIABLE) or _SECONDS)
        super().__init__(*args, **options)

    def _run_output_handler(self) -> None:
        super()._run_output_handler()
        self._heartbeat = self._heartbeat or asyncio.create_task(self._beat())

    async def check_health(self) -> None:
        await super().check_health()
        if self._silent_seconds >= self._stall_seconds:
            raise EngineDeadError

    def shutdown(self, timeout: float | None = None) -> None:
        """An engine that is stuck has nothing to drain."""
        is_stuck = self._heartbeat and self._silent_seconds >= self._stall_seconds
        super().shutdown(0 if is_stuck else timeout)

    @property
    def _is_serving(self) -> bool:
        return not (self.errored or self.engine_core.resources.stop_requested)

    async def _beat(self) -> None:
        while self._is_serving:
            # A refusal is an answer too.
            answer = asyncio.gather(self.is_paused(), return_exceptions=True)
            # Seconds are counted and not read from a clock, so that a paused container loses none.
            while not (await asyncio.wait([answer], timeout=1))[0] and self._is_serving:
                self._count_silence()
            if self._is_serving:
                self._silent_seconds = 0
                await asyncio.sleep(1)

    def _count_silence(self) -> None:
        self._silent_seconds += 1
        if self._silent_seconds == self._stall_seconds:
            logger.error("The engine has not answered for %d s, so /health fails.", self._silent_seconds)
        if self._silent_seconds == self._stall_seconds * _STALLS_UNTIL_DEAD:
            logger.error("The engine has not answered for %d s, and is taken for dead.", self._silent_seconds)
            self.output_processor.propagate_error(EngineDeadError())
            self.output_handler.cancel()  # vLLM's watchdog then stops the server
