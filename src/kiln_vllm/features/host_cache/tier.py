"""The history store as the tier below vLLM's host cache. vLLM calls it on the engine's thread."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln_vllm.histories import identity
from kiln_vllm.histories.settings import Settings, owner
from kiln_vllm.histories.store import Store
from kiln_vllm.histories.tiers import STORE, Tier
from kiln_vllm.histories.writer import Writer
from kiln_vllm.plugin import reports
from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import JobResult, LookupResult, Medium, SecondaryTierManager

_THREADS = 8
# The GPUs compute about twice as many. A disk that is slower is given up for a while.
_TOKENS_A_SECOND, _GRACE_SECONDS, _REST_SECONDS = 5000, 10, 600


class HistoryTier(SecondaryTierManager):
    medium = Medium.STORAGE

    def __init__(self, offloading_spec: Any, settings: Settings, **others: Any) -> None:
        # vLLM would write each block as it is computed. The writer chooses for itself.
        super().__init__(offloading_spec, access_mode="read", **others)
        config = offloading_spec.config
        self.block_bytes, self.blocks = self.block_size_bytes, offloading_spec.num_chunks
        self._block_tokens = max(offloading_spec.tokens_per_block) * offloading_spec.blocks_per_chunk
        layout = config.groups, config.cache, config.kv_cache_layout, config.model.dtype, self.block_bytes
        bounds = settings["gib"] << 30, settings["hours"]
        self._store = Store(Path(settings["root"]), owner(settings), repr(layout), *bounds)
        self._writer = Writer(self._store, self, settings["daily_gib"] << 30, _tell)
        self._is_usable = _has_the_same_files(settings)
        self._readers = ThreadPoolExecutor(_THREADS, "kiln-history-read")
        self._waiting: deque[Any] = deque()
        self._loading: tuple[Any, float, list[Future[list[bytes]]]] | None = None
        self._results: list[Any] = []
        self._rests_until = 0.0

    def attach(self, host_cache: Any) -> None:
        self._status = host_cache._policy.get
        self._writer.start()
        if self._is_usable:
            tokens = len(self._store) * self._block_tokens
            logger.info("The history store holds %d tokens of this release.", tokens)
        else:
            logger.warning("The model's files changed while it loaded, so the history store is not used.")
            _tell(Tier(STORE, False, "the model's files changed while it loaded"))

    def find(self, key: bytes) -> tuple[memoryview, Callable[[], bool]] | None:
        """For the writer, which pins nothing: vLLM forgets a block's status before it reuses the memory."""
        status = self._status(key)
        if status is None or not status.is_ready or status.invalidated:
            return None
        return self._block(status.chunk_id), lambda: self._status(key) is status

    def on_request_finished(self, req_context: Any) -> None:
        if self._is_usable:
            self._writer.add(partial(req_context.get_prefix_keys, None))

    def lookup(self, key: bytes, req_context: Any) -> Any:
        is_there = self._is_usable and key in self._store and time.monotonic() >= self._rests_until
        return LookupResult.HIT if is_there else LookupResult.MISS

    def submit_store(self, job_metadata: Any) -> None:
        raise AssertionError("vLLM gives no blocks to a tier that only reads")

    def submit_load(self, job_metadata: Any) -> None:
        self._waiting.append(job_metadata)

    def on_schedule_end(self, context: Any) -> None:
        """One history loads at a time, so the first agent need not wait for the last one's."""
        while self._waiting and not self._loading:
            job, now = self._waiting.popleft(), time.monotonic()
            if now < self._rests_until or not job.materialize():
                self._results.append(JobResult(job.job_id, success=True))  # with no memory, and so no blocks
                continue
            blocks = list(zip(job.keys, job.chunk_ids.tolist(), strict=True))
            deadline = now + _GRACE_SECONDS + len(blocks) * self._block_tokens / _TOKENS_A_SECOND
            parts = [self._readers.submit(self._read, blocks[n::_THREADS], deadline) for n in range(_THREADS)]
            self._loading = job, now, parts

    def get_finished_jobs(self) -> list[Any]:
        if self._loading and all(part.done() for part in self._loading[2]):
            (job, began, parts), self._loading = self._loading, None
            whole = [key for part in parts for key in part.result()]
            if lost := len(job.keys) - len(whole):
                why = "its disk is too slow" if began < self._rests_until else "they are damaged or gone"
                logger.warning("%d blocks of the history store are computed again: %s.", lost, why)
            seconds, size = time.monotonic() - began, len(whole) * self.block_bytes
            self._results.append(JobResult(job.job_id, not lost, whole, seconds, size))
        results, self._results = self._results, []
        return results

    def wait_for_load(self, seconds: float) -> None:
        if self._loading:
            wait(self._loading[2], seconds)

    def drain_jobs(self) -> None:
        while self._waiting:
            self._results.append(JobResult(self._waiting.popleft().job_id, success=True))
        if self._loading:
            wait(self._loading[2])

    def shutdown(self) -> None:
        self._is_usable = False
        self._readers.shutdown(cancel_futures=True)
        self._writer.stop()

    def _read(self, blocks: list[tuple[bytes, int]], deadline: float) -> list[bytes]:
        whole = []
        for key, place in blocks:
            if time.monotonic() > deadline:
                self._rests_until = time.monotonic() + _REST_SECONDS
                break
            if self._is_usable and self._store.read(key, self._block(place)):
                whole.append(key)
        return whole

    def _block(self, place: int) -> memoryview:
        cache: memoryview = self._primary_kv_view
        return cache[place : place + 1].cast("B")


def _tell(tier: Tier) -> None:
    reports.append([tier])


def _has_the_same_files(settings: Settings) -> bool:
    with suppress(OSError, KilnError):
        return identity.of_files(settings["model"], settings["code"]) == settings["files"]
    return False
