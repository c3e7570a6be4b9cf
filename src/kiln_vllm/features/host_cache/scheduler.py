"""Spare the engine work that vLLM would do for the host cache again and again."""

from itertools import product
from typing import Any

from kiln_vllm.upstream import Scheduler

# It is tried this often all the same, which keeps its history among the host cache's latest.
MOST_STEPS = 32
# A request that arrives at an engine with nothing to run waits this long at most.
IDLE_SECONDS = 0.05


class PatientScheduler(Scheduler):
    """It does not try a request that has found no room on the GPUs again until some has been freed.

    vLLM tries in every step. Each time it finds the whole history in the host cache, pins it and lets it go,
    which takes the host longer than the rest of a decode step does.
    """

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


class ThriftyScheduler(PatientScheduler):
    """A host cache that is smaller than the GPUs' gets each block once, on its way to the store.

    vLLM copies out all that the cache lacks of a history in each turn, and the next history pushes it out.
    """

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Empty steps only look the waiting histories up again, and keep Python's lock from the readers."""
        step = super().schedule(*args, **kwargs)
        if not self.running and not step.total_num_scheduled_tokens and self._has_our_cache():
            for tier in self.connector.connector_scheduler.manager.secondary_tiers:
                tier.wait_for_load(IDLE_SECONDS)
        return step

    def _has_our_cache(self) -> bool:
        transfer = self.vllm_config.kv_transfer_config
        return transfer is not None and "holder" in transfer.kv_connector_extra_config

    def _build_kv_connector_meta(self, connector: Any, step: Any) -> Any:
        extra = self.vllm_config.kv_transfer_config.kv_connector_extra_config
        if step.scheduled_new_reqs and self._has_our_cache():
            accounts = connector.connector_scheduler
            blocks = accounts.manager.primary_tier._num_chunks * extra["blocks_per_chunk"]
            if blocks < self.kv_cache_manager.block_pool.num_gpu_blocks:
                for request, copier in product(step.scheduled_new_reqs, accounts._store_handlers.values()):
                    # As after a load, it then begins past these tokens.
                    copier.on_load_scheduled(
                        accounts._req_status[request.req_id], request.num_computed_tokens
                    )
        return super()._build_kv_connector_meta(connector, step)
