"""Marlin's expert layer without importing vLLM, which is too slow to start under compute-sanitizer.

tests/vllm/features/test_decode_moe.py holds `pack_scales` to what vLLM does when it loads a checkpoint.
"""

import functools
import importlib.util
from pathlib import Path

import torch

from kiln_kernels.moe import Projection

FLOAT4_E2M1_ID = 562949953487106  # vLLM's name for the weights' type


@functools.cache
def library():
    [package] = importlib.util.find_spec("vllm").submodule_search_locations
    torch.ops.load_library(str(Path(package, "_marlin_sm90.so")))
    return torch.ops._marlin_sm90


def pack_scales(quantized):
    """Block scales as unsigned E5M3 in Marlin's order, and the global scales that make up for it."""
    scales = quantized.scales.float()
    boost = 2.0 ** int((448 / scales.max()).log2()) if scales.any() else 1.0
    halves = (scales * (128 * boost)).half()
    stored = (halves.masked_fill(halves < 2, 0).view(torch.int16) >> 7).to(torch.uint8).mT
    order = [lane + 8 * eighth for lane in range(8) for eighth in (0, 2, 1, 3, 4, 6, 5, 7)]
    stored = stored.unflatten(2, (-1, 64))[..., order].flatten(2).contiguous()
    return stored.view(torch.float8_e4m3fn), quantized.global_scales * 2.0**119 / boost


def pack(quantized):
    outputs, inputs = quantized.codes.size(1), 2 * quantized.codes.size(2)
    weights = [
        library().gptq_marlin_repack(codes.view(torch.int32).T.contiguous(), inputs, outputs, 4)
        for codes in quantized.codes
    ]
    return Projection(torch.stack(weights), *pack_scales(quantized))


def blocks_of_routes(topk_ids, count):
    """Routes sorted by expert and padded to whole blocks, each block's expert, the padded length, and a
    block's rows as vLLM chooses them."""
    ids = topk_ids.flatten().cpu()
    rows = next((size for size in (8, 16, 32, 48) if len(ids) / count / size < 0.9), 64)
    routes, owners = [], []
    for expert in sorted(set(ids.tolist()) & set(range(count))):
        own = (ids == expert).nonzero().flatten().tolist()
        routes += own + [len(ids)] * (-len(own) % rows)
        owners += [expert] * (len(routes) // rows - len(owners))
    parts = (routes, owners, [len(routes)])
    return *(torch.tensor(part, dtype=torch.int32, device="cuda") for part in parts), rows


def experts(x, topk_ids, topk_weights, gate_up, down):
    *blocks, block_rows = blocks_of_routes(topk_ids, len(down.weights))
    locks = torch.zeros(1024, dtype=torch.int32, device="cuda")

    def project(rows, matrices, top_k, weighted):
        outputs = matrices.scales.size(2)
        result = rows.new_zeros(topk_ids.numel(), outputs)
        weights = (matrices.weights, None, matrices.scales, matrices.global_scales, None)
        routing = (locks, *blocks, topk_weights, block_rows, top_k, weighted)
        sizes = (FLOAT4_E2M1_ID, len(rows), outputs, rows.size(1))
        defaults = (False, True, False, -1, -1, -1)  # float32 reduction without atomics; Marlin's own tiling
        return library().moe_wna16_marlin_gemm(rows, result, *weights, *routing, *sizes, *defaults)

    gate, up = project(x, gate_up, topk_ids.size(1), False).float().chunk(2, dim=1)
    activations = (torch.nn.functional.silu(gate) * up).bfloat16()
    return project(activations, down, 1, True).view(*topk_ids.shape, -1).sum(dim=1)
