"""The layer's products, with weights that share an input stacked into one launch."""

import torch

from kiln_kernels import _library
from kiln_kernels.gemm._plans import Plan

# Tuned on an H200 within the whole layer, where a neighbour's shared memory counts too.
LATENTS_AND_INDEX_KEY = Plan(48, 2, 2, 227, 5, 1, 999)
QUERIES = Plan(64, 2, 2, 200, 4, 1, 999)
QUERIES_AND_INDEX_QUERIES = Plan(64, 1, 2, 200, 4, 2, 9)
SHARED_UP_AND_ROUTER = Plan(64, 4, 2, 227, 6, 2, 999)


def stacked(
    plan: Plan, x: torch.Tensor, upper: torch.Tensor, lower: torch.Tensor, dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """`x @ cat([upper, lower]).T`."""
    out = x.new_empty((len(x), len(upper) + len(lower)), dtype=dtype)
    _library.load("gemm").stacked_linear.default(out, x, upper, lower, plan)
    return out


def single(plan: Plan, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = x.new_empty((len(x), len(weight)))
    plan.run(out, x, weight, dependent_launch=True)
    return out
