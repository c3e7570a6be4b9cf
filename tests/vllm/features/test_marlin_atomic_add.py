import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from vllm.model_executor.layers.fused_moe.experts import marlin_moe
from vllm.scalar_type import scalar_types

from tests.vllm.support.glm_in_vllm import PROFILES

HIDDEN, EXPERTS, TOKENS, TOP_K = 6144, 168, 40, 8


def atomic_flags(monkeypatch, arm, ranks):
    """`use_atomic_add` of the two expert GEMMs, at the shapes of one of `ranks` ranks."""
    for name, value in PROFILES[arm]["env"].items():
        monkeypatch.setenv(name, value)
    flags = []

    def gemm(activations, output, *args, use_atomic_add, **kwargs):
        flags.append(use_atomic_add)
        return output

    monkeypatch.setattr(marlin_moe.ops, "moe_wna16_marlin_gemm", gemm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    width = 2048 // ranks
    unused = ("bias1", "bias2", "w1_scale", "w2_scale", "topk_weights", "expert_map", "sorted_token_ids")
    with FakeTensorMode():  # tensors that say they are on a GPU
        marlin_moe._fused_marlin_moe(
            hidden_states=torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda"),
            w1=torch.empty(EXPERTS, HIDDEN // 16, 4 * width),
            w2=torch.empty(EXPERTS, width // 16, 2 * HIDDEN),
            num_topk=TOP_K,
            quant_type=scalar_types.float4_e2m1f,
            apply_router_weight_on_input=False,
            block_size_m=8,
            activation_func=lambda *args, **kwargs: None,
            workspace=torch.empty(0),
            **dict.fromkeys((*unused, "expert_ids", "num_tokens_post_padded")),
        )
    return flags


@pytest.mark.patch("marlin-moe-atomic-add")
def test_the_arm_reaches_only_the_first_gemm_at_tp4(monkeypatch, reports):
    assert atomic_flags(monkeypatch, "marlin-atomic", ranks=4) == [True, False]
    assert reports("marlin-atomic") == [(True, "atomic adds for N=1024 and K=6144")]


def test_a_gemm_that_is_too_wide_does_not_qualify(monkeypatch):
    assert atomic_flags(monkeypatch, "marlin-atomic", ranks=2) == [False, False]


def test_it_is_off_by_default(monkeypatch):
    assert atomic_flags(monkeypatch, "control", ranks=4) == [False, False]
