"""Take the host cache's memory, and read the stored histories, in a process beside the server's start.

vLLM would do both only once the weights are loaded, while the agents wait. Whatever is left undone here, it
still does itself.
"""

import mmap
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kiln.formats.flags import Flags
from kiln_vllm.checkpoint import folder
from kiln_vllm.entrypoint import host_cache, host_memory, memory_files, standby
from kiln_vllm.histories import settings, store

_POLL_SECONDS = 0.1


def begin(arranged: Flags, environ: Mapping[str, str]) -> None:
    """The process is no child of the server's, which would never wait for it."""
    extra, server = arranged.get("kv-transfer-config")["kv_connector_extra_config"], os.getpid()
    model = folder.locate(arranged.model or "", arranged.get("revision"), environ)
    weights, size = host_cache.weight_bytes(model) if model else 0, arranged.offloaded_bytes
    # On a cold start the disk is better spent on the weights.
    stores = [each["settings"] for each in extra.get("secondary_tiers", ()) if standby.is_held(environ)]
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            os.nice(19)
            threading.Thread(target=_end_with, args=[server], daemon=True).start()
            if take_memory(memory_files.paths(server, extra["descriptors"]), size, weights, environ):
                for each in stores:
                    keep_reading(each, size, weights, environ)
    finally:
        os._exit(0)


def take_memory(files: Sequence[Path], size: int, weights: int, environ: Mapping[str, str]) -> bool:
    """Only if the weights can stay in the page cache beside it, which may be once the old release is gone."""
    while True:
        was_held, room = standby.is_held(environ), host_memory.room_bytes()
        if size <= min(room - weights, memory_files.most_bytes(room)):
            break
        if not was_held:
            return False
        time.sleep(_POLL_SECONDS)
    size = memory_files.settle(files, size, may_shrink=False)
    # vLLM rounds the size down to its blocks, so of a small cache it may make one part fewer than this.
    parts, mappings = size // memory_files.LEAST_BYTES_IN_A_FILE, []
    for path in files[: max(0, parts - 1)]:
        with path.open("r+b") as file:
            mappings.append(mmap.mmap(file.fileno(), size // min(parts, len(files))))
    memory_files.advise([(each, 0, len(each)) for each in mappings], memory_files.POPULATE_WRITE)
    return True


def keep_reading(stored: settings.Settings, size: int, weights: int, environ: Mapping[str, str]) -> None:
    """Once more when the old release has gone, which frees its memory and may have written more."""
    if standby.is_held(environ):
        read_histories(stored, min(size, host_memory.room_bytes() - weights))
    while standby.is_held(environ):
        time.sleep(_POLL_SECONDS)
    read_histories(stored, min(size, host_memory.room_bytes() - weights))


def read_histories(stored: settings.Settings, room: int) -> None:
    """Into the page cache, the latest first. The engine checks each block when a request needs it."""
    root = Path(stored["root"])
    with Path(os.devnull).open("wb") as nowhere, ThreadPoolExecutor(memory_files.THREADS) as threads:

        def read(file: store.File) -> None:
            with (root / file.folder / file.name).open("rb") as block:
                os.sendfile(nowhere.fileno(), block.fileno(), None, file.size)

        for each in store.latest(root, settings.owner(stored), stored["hours"]):
            if (room := room - each.size) >= 0:
                threads.submit(read, each)


def _end_with(server: int) -> None:
    """Its files would keep their memory for as long as this process has them open."""
    with suppress(OSError):
        while True:
            os.kill(server, 0)
            time.sleep(_POLL_SECONDS)
    os._exit(0)
