"""vLLM's tiered host cache, in the memory files that the entry point opened."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln_vllm.entrypoint import memory_files
from kiln_vllm.upstream import TieringOffloadingSpec, shared_offload_region


class HostCache(TieringOffloadingSpec):
    extra_config_keys = TieringOffloadingSpec.extra_config_keys | {"holder", "descriptors", "may_shrink"}

    def __init__(self, config: Any) -> None:
        extra = config.extra_config
        self._files = memory_files.paths(extra["holder"], extra["descriptors"])
        # By now the memory that others hold can be seen.
        size = memory_files.settle(self._files, int(extra["cpu_bytes_to_use"]), extra["may_shrink"])
        own = replace(config, engine_id=uuid.uuid4().hex, extra_config={**extra, "cpu_bytes_to_use": size})
        super().__init__(own)

    def create_worker(self, kv_caches: Any) -> Any:
        with self._linked():
            return super().create_worker(kv_caches)

    def get_manager(self) -> Any:
        with self._linked():
            manager = super().get_manager()
        for tier in manager.secondary_tiers:
            tier.attach(manager.primary_tier)
        return manager

    @contextmanager
    def _linked(self) -> Iterator[None]:
        """vLLM joins the files that it finds under the engine's name, and then makes none of its own."""
        first = Path(shared_offload_region.SHM_PATH, f"vllm_offload_{self.config.engine_id}.mmap")
        with ExitStack() as links:
            for number, path in enumerate(self._files):
                link = Path(f"{first}.{number}") if number else first
                link.symlink_to(path)
                links.callback(link.unlink)
            yield
