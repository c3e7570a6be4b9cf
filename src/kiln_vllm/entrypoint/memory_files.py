"""The files in memory that hold the host cache. Each process of the server maps them."""

import ctypes
import fcntl
import logging
import mmap
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kiln_vllm.entrypoint import host_memory

logger = logging.getLogger("vllm.kiln")

# vLLM spreads the cache over so many files, since the kernel fills the pages of one file one at a time.
FILES, LEAST_BYTES_IN_A_FILE = 32, 1 << 30
THREADS = 8
POPULATE_WRITE = 23
# Unlike Python's own, it lets other threads run.
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def create() -> list[int]:
    """Unlike files in /dev/shm, these need no --shm-size, and are freed however the server ends."""
    return [os.memfd_create("kiln-host-cache", 0) for _ in range(FILES)]


def paths(holder: int, descriptors: Iterable[int]) -> list[Path]:
    return [Path(f"/proc/{holder}/fd/{each}") for each in descriptors]


def most_bytes(available: int) -> int:
    return available * 2 // 3


def settle(files: Sequence[Path], size: int, may_shrink: bool) -> int:
    """The first process to come sizes the files for all."""
    with files[0].open("rb") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        if settled := os.fstat(first.fileno()).st_size:
            return settled
        if may_shrink and (most := most_bytes(host_memory.host_bytes("MemAvailable"))) < size:
            logger.warning("Others hold the host's memory, so its cache has only %.1f GiB.", most / 2**30)
            size = most
        for path in files:
            os.truncate(path, size)  # only the part that vLLM maps takes memory
    return size


def advise(parts: Iterable[tuple[mmap.mmap, int, int]], advice: int) -> None:
    """Each part is a mapping, an offset and a length. A part that fails is left as it is."""
    with ThreadPoolExecutor(THREADS) as threads:
        for mapping, offset, length in parts:
            base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            threads.submit(_madvise, base + offset, length, advice)
