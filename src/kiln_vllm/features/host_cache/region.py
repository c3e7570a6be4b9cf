"""Map the host cache's files, and unmap them, side by side.

One thread maps 2 GB a second and unmaps 11. With a cache of 176 GiB the agents would wait a minute more.
"""

import mmap
from contextlib import suppress
from typing import Any

from kiln_vllm.entrypoint import memory_files
from kiln_vllm.upstream import SharedOffloadRegion


class Region(SharedOffloadRegion):
    """Neither advice changes a byte. vLLM goes over the pages itself afterwards, and reports what fails."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_populated, self._shard = (
            options.get("populate", True),
            options.get("populate_shard") or (0, 1),
        )
        super().__init__(*args, **options)

    def _map_segments(self) -> None:
        super()._map_segments()
        if self._is_populated:  # all of it, since each rank pins all of it
            self._advise(memory_files.POPULATE_WRITE)

    def cleanup(self) -> None:
        if self.mmap_obj:
            with suppress(RuntimeError):  # once Python is ending, it starts no thread
                self._advise(mmap.MADV_DONTNEED)
        super().cleanup()

    def _advise(self, advice: int) -> None:
        """Each rank begins with other files."""
        first = self._shard[0] * len(self._segments) // self._shard[1]
        segments = self._segments[first:] + self._segments[:first]
        memory_files.advise([(self.mmap_obj, offset, length) for _, offset, length in segments], advice)
