"""Route a GLM's projections to the decode GEMM."""

from typing import Any

import torch

from kiln_kernels.gemm._shapes import MAX_TOKENS
from kiln_vllm.features.decode_gemm.linear import route
from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.plugin.on_build import target_and_draft

FEATURE = feature_of(__name__)


def enable(model: torch.nn.Module, config: Any) -> None:
    if FEATURE.can_run(config):
        names = sorted({shape.name for layer in model.modules() if (shape := route(layer))})
        if FEATURE.suits(None if names else "no unquantized BF16 layer has a tuned shape"):
            FEATURE.report_active(f"up to {MAX_TOKENS} tokens, for {', '.join(names)}")


Model, Draft = target_and_draft(enable)
