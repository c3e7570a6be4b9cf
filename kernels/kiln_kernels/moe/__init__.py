"""NVFP4 routed experts on Hopper: gate and up, SwiGLU, down, and the weighted sum."""

from typing import NamedTuple

import torch

from kiln_kernels import _library

__all__ = [
    "MAX_PREFILL_TOKENS",
    "MAX_TOKENS",
    "Projection",
    "SharedExpert",
    "experts",
    "prefill",
    "prefill_workspace_bytes",
    "workspace_bytes",
]

MAX_TOKENS = 256
MAX_PREFILL_TOKENS = 32768


class Projection(NamedTuple):
    """One projection of every expert, as vLLM leaves it after repacking for Marlin with BF16 activations."""

    weights: torch.Tensor  # int32 [experts, inputs / 16, 2 * outputs]
    scales: torch.Tensor  # float8_e4m3fn [experts, inputs / 16, outputs]
    global_scales: torch.Tensor  # float32 [experts]


class SharedExpert(NamedTuple):
    """The second half of a BF16 expert that serves every token, and is as wide as the routed ones."""

    activations: torch.Tensor  # [tokens, width]
    down: torch.Tensor  # [hidden, width]


def workspace_bytes(tokens: int, top_k: int, hidden: int, width: int) -> int:
    """The scratch memory that one call needs. Raises RuntimeError for sizes that the kernel does not take."""
    return int(_library.load("moe").workspace_bytes(tokens, top_k, hidden, width))


def experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Projection,
    down: Projection,
    *,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    shared: SharedExpert | None = None,
) -> torch.Tensor:
    """For each row of `x`, the sum over its routes of weight * down(silu(gate(row)) * up(row)).

    `x` is bfloat16 [tokens, hidden]; the ids are int32 and their weights float32, both [tokens, top_k]. An id
    that names no expert adds nothing. `workspace` is uint8, needs no clearing, and serves one stream.
    With `shared`, that expert's output is added.
    """
    if out is None:
        out = torch.empty_like(x)
    if workspace is None:
        size = workspace_bytes(len(x), topk_ids.shape[-1], x.shape[-1], 16 * down.weights.shape[-2])
        workspace = torch.empty(size, dtype=torch.uint8, device=x.device)
    operands = (out, workspace, x, topk_ids, topk_weights, *gate_up, *down)
    if shared is None:
        _library.load("moe").experts(*operands)
    else:
        _library.load("moe").experts_and_shared(*operands, *shared)
    return out


def prefill_workspace_bytes(tokens: int, top_k: int, hidden: int, width: int) -> int:
    """As `workspace_bytes`, for `prefill`."""
    return int(_library.load("moe").prefill_workspace_bytes(tokens, top_k, hidden, width))


def prefill(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up: Projection,
    down: Projection,
    *,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    products: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `experts`, by the kernel for many tokens.

    `products` is more scratch memory: uint8, and `top_k` times the size of `x`.
    """
    top_k = topk_ids.shape[-1]
    if out is None:
        out = torch.empty_like(x)
    if workspace is None:
        size = prefill_workspace_bytes(len(x), top_k, x.shape[-1], 16 * down.weights.shape[-2])
        workspace = torch.empty(size, dtype=torch.uint8, device=x.device)
    if products is None:
        products = torch.empty(top_k * x.nbytes, dtype=torch.uint8, device=x.device)
    _library.load("moe").prefill(out, workspace, products, x, topk_ids, topk_weights, *gate_up, *down)
    return out
