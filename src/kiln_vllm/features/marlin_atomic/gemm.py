"""Give the experts' first GEMM the rule that Marlin's dense ones have: atomic adds where N < 2048 <= K."""

from typing import Any

import torch

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import _custom_ops, should_use_atomic_add_reduce

FEATURE = feature_of(__name__)


def first_gemm(x: torch.Tensor, *operands: Any, **options: Any) -> torch.Tensor:
    # The switch is asked first, or the shared rule would log advice to turn it on.
    if FEATURE.is_on:
        (m, k), n = x.shape, options["size_n"]
        suits = options["use_atomic_add"] = should_use_atomic_add_reduce(m, n, k, x.device, x.dtype)
        if not torch.compiler.is_dynamo_compiling() and FEATURE.suits(
            None if suits else f"N is {n}, K is {k}"
        ):
            FEATURE.report_active(f"atomic adds for N={n} and K={k}")
    return _custom_ops.moe_wna16_marlin_gemm(x, *operands, **options)
