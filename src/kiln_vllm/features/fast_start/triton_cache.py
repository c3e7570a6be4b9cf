"""Triton writes each kernel to its cache at first use, and the volume may have filled since the start."""

import tempfile
from typing import Any

import triton

from kiln_vllm.jit.for_triton import ArchiveFirst


class Spilling(ArchiveFirst):
    """What the cache cannot take goes to /tmp."""

    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            super().__init__(*args, **options)
        except OSError:
            self._spill()

    def put(self, *args: Any, **options: Any) -> str:
        try:
            return super().put(*args, **options)
        except OSError:
            self._spill()
            return super().put(*args, **options)

    def _spill(self) -> None:
        self.cache_dir = tempfile.mkdtemp(prefix="kiln-triton-")
        self.lock_path = f"{self.cache_dir}/lock"


def install() -> None:
    triton.knobs.cache.manager_class = Spilling
