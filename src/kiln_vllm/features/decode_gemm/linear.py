"""A linear layer's product on the decode GEMM, for the batches at which that is faster."""

from typing import Any

import torch

from kiln_kernels.gemm import _plans
from kiln_kernels.gemm._shapes import MAX_TOKENS, Shape, shape_of
from kiln_vllm.upstream import GateLinear, LinearBase, UnquantizedLinearMethod


class DecodeGemm:
    """One shape's product, or None for an input that the stock path must take."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.plans = {tokens: _plans.routed(shape, tokens) for tokens in range(1, MAX_TOKENS + 1)}

    def __call__(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
        # A compiled graph would keep the choice made for one token count, and use it for all.
        if torch.compiler.is_compiling() or x.dim() != 2:
            return None
        plan = self.plans.get(x.shape[0])
        if plan is None or weight.shape != (self.shape.n, self.shape.k) or not (_fits(x) and _fits(weight)):
            return None
        out = x.new_empty((x.shape[0], self.shape.n), dtype=self.shape.out_dtype)
        plan.run(out, x, weight, dependent_launch=True)
        return out


def _fits(matrix: torch.Tensor) -> bool:
    """Whether the copy engine can read it as it lies."""
    return (
        matrix.is_cuda
        and matrix.dtype == torch.bfloat16
        and matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1]
        and matrix.stride(0) % 8 == 0
        and matrix.data_ptr() % 16 == 0
    )


class DecodeLinearMethod(UnquantizedLinearMethod):
    def __init__(self, gemm: DecodeGemm) -> None:
        super().__init__()
        self.gemm = gemm

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = self.gemm(x, layer.weight) if bias is None else None
        return super().apply(layer, x, bias) if out is None else out


class Gate(GateLinear):
    """The router's gate picks its own kernels, and reaches its quant_method only as a last resort."""

    decode_gemm: DecodeGemm | None = None

    def forward(self, x: torch.Tensor) -> Any:
        out = self.decode_gemm(x, self.weight) if self.decode_gemm else None
        return super().forward(x) if out is None else self._return(out)


def route(layer: torch.nn.Module) -> Shape | None:
    """Switch the layer over, if it is a plain BF16 product of a tuned shape."""
    if not isinstance(layer, LinearBase) or type(layer.quant_method) is not UnquantizedLinearMethod:
        return None
    if layer.weight.dtype != torch.bfloat16 or layer.bias is not None:
        return None
    is_router = isinstance(layer, GateLinear)
    shape = shape_of(layer.weight.shape, torch.float32 if is_router else torch.bfloat16)
    if shape is None:
        return None
    if is_router:
        # The draft model's router asks for no dtype, and so gets its weight's.
        layer.decode_gemm = DecodeGemm(shape._replace(out_dtype=layer.out_dtype or torch.bfloat16))
    else:
        layer.quant_method = DecodeLinearMethod(DecodeGemm(shape))
    return shape
