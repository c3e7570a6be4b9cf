"""Sparse MLA attention on Hopper, for the few heads that one rank has."""

import functools

import torch

from kiln_kernels import _library
from kiln_kernels.attention._plans import Plan, choose

__all__ = [
    "LATENT",
    "MAX_HEADS",
    "MAX_SELECTED",
    "MAX_TOKENS",
    "MAX_VALUE_TOKENS",
    "ROPE",
    "VALUE",
    "Plan",
    "project_values",
    "sparse_decode",
]

LATENT, ROPE, VALUE, MAX_HEADS, MAX_SELECTED = 512, 64, 256, 16, 2048
MAX_TOKENS, MAX_VALUE_TOKENS = 65535, 64


@functools.cache
def _plan_for(tokens: int, device: int) -> Plan:
    return choose(tokens, functools.partial(_library.load("attention").resident_clusters, device))


def sparse_decode(
    q_latent: torch.Tensor,
    q_rope: torch.Tensor,
    cache: torch.Tensor,
    indices: torch.Tensor,
    counts: torch.Tensor,
    scale: float,
    *,
    out: torch.Tensor | None = None,
    plan: Plan | None = None,
) -> torch.Tensor:
    """Each token's attention over the rows of `cache` that the first `counts` of its `indices` name.

    The queries are bfloat16 [tokens, heads, 512] and [tokens, heads, 64], and the cache [rows, 576], whose
    first 512 columns are also the values. `indices` is int32 [tokens, selected] and `counts` int32 [tokens].
    An index that names no row, such as -1, is skipped, and a token with no rows gets zeros.
    """
    library = _library.load("attention")
    tokens = len(q_latent)
    if out is None:
        out = q_latent.new_empty(q_latent.shape)
    if plan is None:
        # The library refuses a tensor on the CPU, and an empty one, by name.
        plan = _plan_for(tokens, q_latent.get_device()) if q_latent.is_cuda and tokens else Plan(1)
    workspace = None
    if plan.splits > 1 and not plan.clustered:
        workspace = q_latent.new_empty(library.workspace_bytes(tokens, plan.splits), dtype=torch.uint8)
    operands = (q_latent, q_rope, cache, indices, counts)
    library.sparse_decode(out, workspace, *operands, scale, plan.splits, plan.slots, plan.keeps_rows)
    return out


def project_values(latent: torch.Tensor, weights: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """`torch.bmm` for attention's result, bfloat16 [heads, tokens, 512], and the values' [heads, 512, 256].

    It takes up to 64 tokens. The weights must be contiguous along their 512, as vLLM keeps them. They are
    read while earlier kernels still run, so none of those may write them.
    """
    _library.load("attention").project_values(out, latent, weights)
    return out
