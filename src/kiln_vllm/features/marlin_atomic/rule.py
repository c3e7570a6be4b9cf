"""Give Marlin's expert GEMMs the rule that its dense ones have: atomic adds where N < 2048 <= K."""

import torch

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import should_use_atomic_add_reduce

FEATURE = feature_of(__name__)


def use_atomic_add(activations: torch.Tensor, n: int) -> bool:
    # Asked first, or the shared rule would log advice to switch this on.
    if not FEATURE.is_on:
        return False
    m, k = activations.shape
    suits: bool = should_use_atomic_add_reduce(m, n, k, activations.device, activations.dtype)
    if not torch.compiler.is_dynamo_compiling() and FEATURE.suits(
        None if suits else f"N is {n} and K is {k}"
    ):
        FEATURE.report_active(f"atomic adds for N={n} and K={k}")
    return suits
