"""vLLM's RMSNorm, with the residual's sum and the norm of a small step in one of kiln's kernels."""

from typing import Any

import torch

from kiln_kernels import fused
from kiln_vllm.features.fused_decode.parts import is_small_step
from kiln_vllm.upstream import RMSNorm


class Norm(RMSNorm):
    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None or not (is_small_step(x) and is_small_step(residual)):
            return super().forward(x, residual)
        fused.add_norm(x, residual, self.weight, self.variance_epsilon)
        return x, residual
