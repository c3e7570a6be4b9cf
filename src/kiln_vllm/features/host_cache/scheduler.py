"""Do not try a request that has found no room on the GPUs again until some has been freed.

vLLM tries in every step. Each time it finds the whole history in the host cache, pins it and lets it go,
which takes the host longer than the rest of a decode step does.
"""

from typing import Any

from kiln_vllm.upstream import Scheduler

# It is tried this often all the same, which keeps its history among the host cache's latest.
MOST_STEPS = 32


class PatientScheduler(Scheduler):
    _offered = _refused = None  # requests
    _free_then = _steps_left = 0

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._offered = None
        step = super().schedule(*args, **kwargs)
        self._steps_left -= 1
        # Data-parallel engines tell each other of every refusal.
        is_alone = self.vllm_config.parallel_config.data_parallel_size == 1
        if self.prefill_kv_stopped and self.connector is not None and is_alone:
            self._refused, self._free_then, self._steps_left = self._offered, self._free_now(), MOST_STEPS
        return step

    def _next_waiting_queue(self, take_async_kv: bool) -> Any:
        """An empty one ends this step's admissions, as a refusal does."""
        if queue := super()._next_waiting_queue(take_async_kv):
            self._offered = queue.peek_request()
            may_wait = self._offered is self._refused and self.running and self._steps_left > 0
            if may_wait and self._free_now() <= self._free_then:
                return ()
        return queue

    def _free_now(self) -> int:
        return int(self.kv_cache_manager.block_pool.get_num_free_blocks())
