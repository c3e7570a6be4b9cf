"""Fill a parameter that stacks a layer's experts straight from the checkpoint's files."""

import os
import queue
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

import torch

from kiln.errors import KilnError
from kiln.formats.safetensors import Tensor

_DTYPES = {
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
}
_PROJECTIONS = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
_THREADS = 8
_BUFFER_BYTES = 16 << 20


@dataclass(frozen=True)
class Stack:
    """The parameter holds one share of each of its tensors, end to end."""

    parameter: torch.Tensor
    tensors: Mapping[str, Tensor]
    runs: int  # a share is so many runs of bytes: one for whole rows, and one in each row for columns
    rank: int
    ranks: int

    @property
    def share(self) -> int:
        return self.parameter.nbytes // len(self.tensors)


def stack_of(
    name: str, parameter: torch.Tensor, prefix: str, stored: Mapping[str, Tensor], rank: int, ranks: int
) -> Stack | None:
    """None unless the checkpoint has every expert under `prefix`, in just the parameter's type and shape."""
    kind, _, suffix = name.partition("_")
    if kind not in _PROJECTIONS or not parameter.is_contiguous():
        return None
    projections, (experts, *each) = _PROJECTIONS[kind], parameter.shape
    shapes: Sequence[tuple[int, ...]]
    if len(each) == 2:
        rows, columns = each
        runs, shapes = (
            (1, [(rows // 2 * ranks, columns)]) if kind == "w13" else (rows, [(rows, columns * ranks)])
        )
    elif parameter.numel() == experts * len(projections):  # a number for each matrix, which every rank needs
        runs, shapes, rank, ranks = 1, [(), (1,)], 0, 1
    else:
        return None
    tensors = {}
    for expert in range(experts):
        for projection in projections:
            found = stored.get(key := f"{prefix}.{expert}.{projection}.{suffix}")
            if not found or _DTYPES.get(found.dtype) != parameter.dtype or found.shape not in shapes:
                return None
            tensors[key] = found
    stack = Stack(parameter, tensors, runs, rank, ranks)
    return stack if all(found.size == stack.share * ranks for found in tensors.values()) else None


def fill(stacks: Sequence[Stack]) -> None:
    """Threads gather shares in pinned buffers, and each full buffer is one copy to the GPU."""
    if not stacks:
        return
    device, size = stacks[0].parameter.device, max(_BUFFER_BYTES, *(stack.share for stack in stacks))
    buffers: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
    for _ in range(_THREADS):
        buffers.put(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"))

    def copy(stack: Stack, first: int) -> None:
        tensors, share = list(stack.tensors.values())[first : first + size // stack.share], stack.share
        buffer = buffers.get()
        try:
            part = buffer[: len(tensors) * share]
            _gather(stack, tensors, part)
            with torch.cuda.device_of(stack.parameter):
                stack.parameter.data.view(-1).view(torch.uint8).narrow(0, first * share, len(part)).copy_(
                    part
                )
        finally:
            buffers.put(buffer)

    jobs = [(stack, first) for stack in stacks for first in range(0, len(stack.tensors), size // stack.share)]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda job: copy(*job), jobs))


def _gather(stack: Stack, tensors: Sequence[Tensor], into: torch.Tensor) -> None:
    shares = into.numpy().reshape(len(tensors), stack.runs, -1)
    strided = stack.runs > 1 and stack.ranks > 1
    whole = torch.empty(tensors[0].size * strided, dtype=torch.uint8, device="cpu").numpy()
    for path, group in groupby(zip(tensors, shares, strict=True), lambda pair: pair[0].file):
        try:
            with path.open("rb", buffering=0) as file:
                for tensor, share in group:
                    if strided:
                        _read(file.fileno(), tensor.offset, whole.data)
                        share[:] = whole.reshape(stack.runs, stack.ranks, -1)[:, stack.rank]
                    else:
                        _read(file.fileno(), tensor.offset + stack.rank * share.size, share.reshape(-1).data)
        except OSError as error:
            raise KilnError(f"cannot read {path}: {error.strerror or error}") from None


def _read(file: int, offset: int, into: memoryview) -> None:
    while into:
        if not (count := os.preadv(file, [into], offset)):
            raise OSError("it was cut short while the model loaded")
        offset, into = offset + count, into[count:]
