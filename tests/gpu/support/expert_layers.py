"""Expert layers for the GPU tests, on weights that Marlin's own kernel repacked."""

import functools

import torch

from kiln_kernels import _timing, moe
from kiln_kernels.moe._synthetic import Experts, random_experts, random_routes
from tests.support import marlin_moe

HIDDEN, TOP_K = 6144, 8
FP8 = torch.float8_e4m3fn


class Layer:
    # Two roundings to BF16 give 0.0023.
    row_error = 0.005

    def __init__(self, experts):
        self.experts, self.count = experts, len(experts.down.codes)
        self.packed = [marlin_moe.pack(part) for part in experts]
        self.hidden, self.width = experts.down.codes.size(1), 2 * experts.down.codes.size(2)

    def batch(self, tokens, routing="uniform", top_k=TOP_K):
        x = torch.randn(tokens, self.hidden, dtype=torch.bfloat16, device="cuda")
        return x, *random_routes(tokens, self.count, top_k, routing)

    def run(self, x, ids, weights):
        """Output and scratch start as NaN, so that reading what was never written shows."""
        size = moe.workspace_bytes(*ids.shape, self.hidden, self.width)
        scratch = torch.full((size,), 255, dtype=torch.uint8, device="cuda")
        return moe.experts(
            x, ids, weights, *self.packed, out=torch.full_like(x, torch.nan), workspace=scratch
        )

    def check(self, *batch):
        result, reference = self.run(*batch), self.experts.reference(*batch)
        error = _timing.relative_error(result, reference)
        marlins = _timing.relative_error(marlin_moe.experts(*batch, *self.packed), reference)
        print(f"error {error:.3g}, Marlin's {marlins:.3g}, ratio {error / marlins:.2f}")
        assert error <= 1.1 * marlins
        # Taken by token, since one bad row can hide among many.
        assert ((result - reference).norm(dim=1) <= self.row_error * reference.norm(dim=1)).all()
        return result


class PrefillLayer(Layer):
    # Three give 0.0029.
    row_error = 0.006

    def run(self, x, ids, weights):
        sizes = moe.prefill_workspace_bytes(*ids.shape, self.hidden, self.width), ids.size(1) * x.nbytes
        workspace, products = (torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in sizes)
        out = torch.full_like(x, torch.nan)
        return moe.prefill(x, ids, weights, *self.packed, out=out, workspace=workspace, products=products)


@functools.cache
def layer_of(count=168, width=512, hidden=HIDDEN, kind=Layer):
    torch.manual_seed(count + width)
    return kind(random_experts(count, hidden, width))


def with_scales(layer, lowest, highest, gain):
    """Scales from a range of FP8 bit patterns, in which 8 is the smallest normal number and 126 is 448."""

    def replace(part):
        bits = torch.randint(lowest, highest + 1, part.scales.shape, dtype=torch.uint8, device="cuda")
        bits[..., ::5] = 0
        return part._replace(scales=bits.view(FP8), global_scales=part.global_scales * gain)

    return type(layer)(Experts(*map(replace, layer.experts)))


def plain_projections(count, width):
    """Of hidden size 1024, made with few kernels, since a sanitizer slows each."""
    return [
        moe.Projection(
            torch.randint(2**31 - 1, (count, inputs // 16, 2 * outputs), dtype=torch.int32, device="cuda"),
            torch.full((count, inputs // 16, outputs), 200, dtype=torch.uint8, device="cuda").view(FP8),
            torch.full((count,), 2.0**108, device="cuda"),
        )
        for inputs, outputs in ((1024, 2 * width), (width, 1024))
    ]
