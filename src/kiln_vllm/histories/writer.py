"""Copy finished requests' blocks from the host cache to the store, the latest history first.

Busy agents make terabytes of blocks a day, which would wear a disk out. So the writer keeps to a daily
allowance, except while a next release gets ready and as the server stops, when the blocks are soon lost.
"""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from kiln_vllm.histories import store
from kiln_vllm.histories.store import Store
from kiln_vllm.histories.tiers import STORE, Tier

logger = logging.getLogger("vllm.kiln")

_SUCCESSOR = "successor"
_HURRY_SECONDS = 900
# The GPUs are idle by then, and the next release waits for this one's exit.
STOP_SECONDS = 10
_SWEEP_SECONDS = 600
_RETRY_SECONDS = 60
_THREADS = 4


class HostCache(Protocol):
    block_bytes: int
    blocks: int

    def find(self, key: bytes) -> tuple[memoryview, Callable[[], bool]] | None:
        """A block's memory, and a test of whether that has held this block ever since."""


def announce_successor(root: Path) -> None:
    """Tell the server that runs on this volume that it will soon be stopped."""
    with suppress(OSError):
        store.make_private(root)
        (root / _SUCCESSOR).touch(mode=0o600)


class Writer:
    def __init__(self, into: Store, cache: HostCache, daily_bytes: int, tell: Callable[[Tier], None]) -> None:
        self._store, self._cache, self._daily_bytes = into, cache, daily_bytes
        self._tell, self._fault = tell, ""
        self._file_bytes = cache.block_bytes + store.CHECKSUM_BYTES
        self._finished: deque[tuple[int, Callable[[], Sequence[bytes]]]] = deque(maxlen=cache.blocks)
        self._unsaved: OrderedDict[bytes, int] = OrderedDict()  # with each one's last use, the latest last
        self._allowance, self._room = float(daily_bytes), 0
        self._counted = self._swept = self._resumes = time.monotonic()
        self._announced = self._announcement()
        self._hurries_until, self._deadline = 0.0, float("inf")
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(_THREADS, "kiln-history-write")
        self._thread = threading.Thread(target=self._run, name="kiln-history-writer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, history: Callable[[], Sequence[bytes]]) -> None:
        """`history` lists a finished request's blocks in order. It is called off the engine's thread."""
        self._finished.append((time.time_ns(), history))

    def stop(self) -> None:
        self._hurries_until = self._deadline = time.monotonic() + STOP_SECONDS
        self._stopping.set()
        self._thread.join(STOP_SECONDS + 1)

    def _run(self) -> None:
        while not self._stopping.wait(1):
            self.catch_up()
        self.catch_up()
        self._store.save_times()
        self._pool.shutdown()
        logger.info("The history store holds %d blocks of this release.", len(self._store))

    def catch_up(self) -> None:
        """Write all that may be written now."""
        try:
            if time.monotonic() > self._swept + _SWEEP_SECONDS:
                self._make_room()
            while time.monotonic() < self._deadline and (batch := self._next_batch()):
                for written in [self._pool.submit(self._store.write, *each) for each in batch]:
                    written.result()
                self._report("")
        except OSError as error:
            self._pause(error.strerror or str(error))

    def _next_batch(self) -> list[tuple[bytes, memoryview, int, Callable[[], bool]]]:
        self._take_finished()
        now = time.monotonic()
        earned = (now - self._counted) * self._daily_bytes / 86400
        self._allowance, self._counted = min(self._allowance + earned, self._daily_bytes), now
        if (announced := self._announcement()) != self._announced:
            self._announced, self._hurries_until = announced, now + _HURRY_SECONDS
        if not self._unsaved or (now < self._resumes and not self._stopping.is_set()):
            return []
        batch: list[tuple[bytes, memoryview, int, Callable[[], bool]]] = []
        while self._unsaved and len(batch) < _THREADS:
            if self._allowance < self._file_bytes and now >= self._hurries_until:
                break
            key, used_ns = next(reversed(self._unsaved.items()))
            if key not in self._store and (found := self._cache.find(key)):
                if not self._has_room():
                    if batch:  # whose files the store cannot count until they are written
                        break
                    self._make_room(self._file_bytes, used_ns)
                if self._room < self._file_bytes:
                    self._unsaved.clear()  # the rest are older still
                    if not self._store:
                        self._pause("its volume has no room to spare")
                    break
                batch.append((key, found[0], used_ns, found[1]))
                self._room -= self._file_bytes
                self._allowance = max(0, self._allowance - self._file_bytes)
            del self._unsaved[key]
        return batch

    def _take_finished(self) -> None:
        while self._finished:
            used_ns, history = self._finished.popleft()
            # A block is of no use without those before it, so it counts as a little older than they.
            for place, key in reversed(list(enumerate(history()))):
                if key in self._store:
                    self._store.touch(key, used_ns - 1000 * place)
                else:
                    self._unsaved[key] = used_ns - 1000 * place
                    self._unsaved.move_to_end(key)
            while len(self._unsaved) > self._cache.blocks:
                self._unsaved.popitem(last=False)

    def _has_room(self) -> bool:
        """Others may have filled the volume since the room was made, or removed the store."""
        with suppress(FileNotFoundError):
            return min(self._room, store.spare_bytes(self._store.root)) >= self._file_bytes
        return False

    def _make_room(self, wanted: int = 0, used_ns: int = 0) -> None:
        self._swept, self._room = time.monotonic(), 0
        self._room = self._store.make_room(wanted, used_ns)

    def _announcement(self) -> int | None:
        with suppress(OSError):
            return (self._store.root / _SUCCESSOR).stat().st_mtime_ns
        return None

    def _pause(self, why: str) -> None:
        logger.warning("Histories are not being written to %s: %s.", self._store.root, why)
        self._resumes = time.monotonic() + _RETRY_SECONDS
        self._report(f"it cannot be written: {why}")

    def _report(self, fault: str) -> None:
        if fault != self._fault:
            self._fault = fault
            self._tell(Tier(STORE, not fault, fault))
