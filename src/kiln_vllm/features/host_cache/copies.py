"""Copy histories to and from the host on a thread of their own, so that the engine goes on launching steps.

A history is a copy for each block and layer, 100,000 or so. The driver takes them only as fast as they run,
and no step gets past the batch that it is working on.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from kiln_vllm.upstream import TorchCopyEngine, TorchCopyStream

# vLLM's C++ cuts the batches, so the thread needs Python's lock only before and after.
_BATCH_VARIABLE, _BATCH = "VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS", 128


class Engine(TorchCopyEngine):
    """vLLM makes one for each queue of transfers."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        os.environ.setdefault(_BATCH_VARIABLE, str(_BATCH))
        device = torch.cuda.current_device()
        self.thread = ThreadPoolExecutor(1, "kiln-host-copy", lambda: torch.cuda.set_device(device))

    def new_stream(self) -> "Stream":
        return Stream(self)

    def close(self) -> None:
        self.thread.shutdown()


class Stream(TorchCopyStream):
    """The thread does all of a transfer's waiting, so its future ends when the last byte has landed."""

    _transfer: Future[None]

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._computed = torch.cuda.Event(blocking=True)

    def wait_for_compute(self) -> None:
        self._computed.record()

    def wait_for(self, previous: "Stream") -> None:
        """The engine's one thread has finished that before it begins this."""

    def submit(self, batch: Any, num_ops: int) -> None:
        self._transfer = self._engine.thread.submit(self._copy, batch, num_ops)

    def make_compute_wait(self) -> None:
        """The next step overwrites these blocks. A failure is reported when vLLM next asks."""
        wait([self._transfer])

    def done(self) -> bool:
        if is_done := self._transfer.done():
            self.synchronize()
        return is_done

    def synchronize(self) -> None:
        self._transfer.result()

    def _copy(self, batch: Any, num_ops: int) -> None:
        self._computed.synchronize()
        try:
            super().submit(batch, num_ops)
        except RuntimeError:
            self.abort()
            raise
        finally:  # after a failure too, the batches before it are still landing
            super().synchronize()
