"""The Marlin that kiln compiles, against float32, at the shapes of one TP4 rank of GLM-5.2."""

import os
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_nvfp4_moe_layer_for_marlin
from vllm.scalar_type import scalar_types

from kiln_vllm.small_glm.design import TOP_K, Design
from kiln_vllm.small_glm.matrices import dequantize, random_matrix

RANK = Design().cut(1, of=4)
EXPERTS, EXPERT_WIDTH, HIDDEN = RANK.experts, RANK.expert_width, RANK.hidden
# The layer rounds to BF16 about six times in a row, each by 0.0017 RMS.
TOLERANCE = 0.008


@pytest.fixture(autouse=True, scope="module")
def on_the_gpu_with_no_ptx_compiler():
    assert os.environ["CUDA_DISABLE_PTX_JIT"] == "1", "with the driver's compiler on, these tests prove less"
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


@pytest.fixture(scope="module")
def experts():
    gate_up = [random_matrix("nvfp4", 2 * EXPERT_WIDTH, HIDDEN) for _ in range(EXPERTS)]
    down = [random_matrix("nvfp4", HIDDEN, EXPERT_WIDTH) for _ in range(EXPERTS)]
    layer = SimpleNamespace(
        num_experts=EXPERTS,
        hidden_size=HIDDEN,
        intermediate_size_per_partition=EXPERT_WIDTH,
        params_dtype=torch.bfloat16,
    )
    parts = ("weight", "weight_scale", "weight_scale_2")
    stacked = [
        torch.stack([each[part] for each in matrices]) for matrices in (gate_up, down) for part in parts
    ]
    packed = prepare_nvfp4_moe_layer_for_marlin(layer, *stacked, is_act_and_mul=True)
    names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
    return SimpleNamespace(gate_up=gate_up, down=down, packed=dict(zip(names, packed, strict=True)))


def routed_tokens(count):
    weights, chosen = torch.rand(count, EXPERTS).topk(TOP_K)
    return torch.randn(count, HIDDEN).bfloat16(), torch.rand_like(weights), chosen.int()


def marlin(experts, tokens, weights, chosen):
    return fused_marlin_moe(
        tokens,
        bias1=None,
        bias2=None,
        topk_weights=weights,
        topk_ids=chosen,
        quant_type_id=scalar_types.float4_e2m1f.id,
        **experts.packed,
    )


def float32(experts, tokens, weights, chosen):
    output = torch.zeros(tokens.shape)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        gate, up = (tokens[rows].float() @ dequantize(experts.gate_up[expert]).T).chunk(2, dim=1)
        result = (torch.nn.functional.silu(gate) * up) @ dequantize(experts.down[expert]).T
        output[rows] += weights[rows, slots, None] * result
    return output


# Decode steps, then one count for each of Marlin's larger row tiles, up to a full prefill chunk.
@pytest.mark.parametrize("count", [1, 4, 16, 40, 64, 256, 512, 768, 8384])
def test_every_token_matches_float32(experts, count, record_property):
    inputs = routed_tokens(count)
    expected = float32(experts, *inputs)
    error = ((marlin(experts, *inputs) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    record_property("worst_relative_error", error)
    assert error < TOLERANCE


def test_float16_is_refused_by_name(experts):
    tokens, weights, chosen = routed_tokens(4)
    with pytest.raises(RuntimeError, match="This image has no sm_90 Marlin MoE kernels"):
        marlin(experts, tokens.half(), weights, chosen)
