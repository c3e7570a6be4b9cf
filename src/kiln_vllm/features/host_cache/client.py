"""Free the host cache's files side by side, once the engine has ended."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kiln_vllm.entrypoint.memory_files import THREADS
from kiln_vllm.upstream import AsyncLLM


class Client(AsyncLLM):
    def shutdown(self, timeout: float | None = None) -> None:
        """The kernel would free 6 GB a second as this process ends, while the next release waits."""
        super().shutdown(timeout)
        transfer = getattr(getattr(self, "vllm_config", None), "kv_transfer_config", None)
        extra = transfer.kv_connector_extra_config if transfer else {}
        if extra.get("holder") == os.getpid() and not multiprocessing.active_children():
            with suppress(RuntimeError), ThreadPoolExecutor(THREADS) as threads:
                for descriptor in extra["descriptors"]:
                    threads.submit(os.ftruncate, descriptor, 0)
