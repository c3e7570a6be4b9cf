"""Which expert layers and batches vLLM gives to kiln's kernel. Only the GPU is stood in for."""

import math
import os
from unittest import mock

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
    nvfp4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
from vllm.scalar_type import scalar_types

from kiln_kernels import _library, moe
from kiln_kernels.moe._synthetic import random_experts, random_routes
from kiln_vllm.features.decode_moe.experts import Sm90Experts
from tests.support import marlin_moe
from tests.vllm.support import pretend_gpu
from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config

DECODE, PREFILL = "VLLM_GLM52_SM90_FUSED_MOE", "VLLM_GLM52_SM90_PREFILL_MOE"


def switched(on):
    return mock.patch.dict(os.environ, {name: str(int(name in on)) for name in (DECODE, PREFILL)})


@pytest.mark.parametrize(
    ("on", "name"), [((DECODE,), "Sm90Experts"), ((PREFILL,), "Sm90Experts"), ((), "MarlinExperts")]
)
def test_either_switch_gives_the_models_nvfp4_experts_kilns_class(tmp_path, reports, on, name):
    config = engine_config(write_config(tmp_path, num_hidden_layers=4), "-tp=1")
    with cpu_rank(config), switched(on):
        experts = build(config).model.layers[3].mlp.experts.routed_experts
        build(config, draft=True)
    assert experts.quant_method.experts_cls.__name__ == name
    assert reports("decode-moe") == [(False, "the experts are not NVFP4 on Marlin")] * (DECODE in on)


def layer(count=168, width=512, use_ep=False, cls=Sm90Experts, on=(DECODE,), **changes):
    parallel = FusedMoEParallelConfig.make_no_parallel()
    parallel.use_ep = use_ep
    settings = {
        "num_experts": count,
        "num_local_experts": count,
        "num_logical_experts": count,
        "experts_per_token": 8,
        "hidden_dim": 6144,
        "intermediate_size": width,
        "activation": MoEActivation.SILU,
        "device": "cpu",
        "routing_method": RoutingMethodType.DeepSeekV3,
        "moe_parallel_config": parallel,
        "in_dtype": torch.bfloat16,
    }
    scales = {name: torch.ones(1) for name in ("g1_alphas", "g2_alphas", "w1_scale", "w2_scale")}
    with switched(on):
        return cls(FusedMoEConfig(**settings | changes), nvfp4_w4a16_moe_quant_config(**scales))


def serve(experts, tokens, ids_type=torch.int32, kernel="experts", **changes):
    """Sends a batch through vLLM's own caller. Returns the calls that reached kiln's kernel and Marlin."""
    ids, weights = random_routes(tokens, 168, 8, "uniform", "cpu")
    call = {
        "in_dtype": torch.bfloat16,
        "a1q": torch.zeros(tokens, 6144, dtype=torch.bfloat16),
        "a1q_scale": None,
        "w1": torch.empty(168, 384, 2048, dtype=torch.int32, device="meta"),
        "w2": torch.empty(168, 32, 12288, dtype=torch.int32, device="meta"),
        "topk_weights": weights,
        "topk_ids": ids.to(ids_type),
        "activation": MoEActivation.SILU,
        "global_num_experts": 168,
        "local_num_experts": 168,
        "expert_map": None,
        "apply_router_weight_on_input": False,
        "expert_tokens_meta": None,
    }
    dispatch = mock.Mock(allocate_fused_expert_output=lambda *_: None)
    manager = mock.Mock(get_simultaneous=lambda *specs: [torch.empty(s, dtype=t) for s, t in specs])
    with (
        mock.patch.object(modular_kernel, "current_workspace_manager", lambda: manager),
        mock.patch.object(moe, kernel, autospec=True) as kiln,
        mock.patch.object(MarlinExperts, "apply", autospec=True) as marlin,
    ):
        modular_kernel.FusedMoEKernelModularImpl(dispatch, experts)._fused_experts(**call | changes)
    return kiln.call_args_list, marlin.call_args_list


@pytest.mark.parametrize(("count", "width"), [(168, 512), (256, 512), (168, 256), (256, 256)])
def test_glm_layers_say_that_they_use_the_kernel(reports, count, width):
    layer(count, width)
    assert reports("decode-moe") == [(True, "1 to 256 tokens")]


@pytest.mark.parametrize("tokens", [1, 40, 256])
def test_decode_batches_reach_the_kernel_with_marlins_own_tensors(tokens):
    experts = layer()
    [call], marlin = serve(experts, tokens)
    gate_up, down = call.args[3:]
    assert not marlin
    assert gate_up.scales is experts.w1_scale and gate_up.global_scales is experts.g1_alphas
    assert down.scales is experts.w2_scale and down.global_scales is experts.g2_alphas
    assert (gate_up.weights.size(1), down.weights.size(1)) == (384, 32)
    workspace = call.kwargs["workspace"]
    assert workspace.dtype == torch.uint8 and workspace.dim() == 1
    assert len(workspace) >= moe.workspace_bytes(tokens, 8, 6144, 512)


@pytest.mark.parametrize(
    "batch",
    [
        {"tokens": 257},
        {"tokens": 4, "ids_type": torch.int64},
        {"tokens": 4, "expert_map": torch.arange(168)},
        {"tokens": 4, "apply_router_weight_on_input": True},
    ],
)
def test_other_batches_go_to_marlin(batch):
    assert [len(calls) for calls in serve(layer(), **batch)] == [0, 1]


@pytest.mark.parametrize("width", [512, 256])
@pytest.mark.parametrize("tokens", [257, 8384])
def test_prefill_fits_in_marlins_scratch_beside_the_output(tokens, width):
    experts = layer(width=width, on=(DECODE, PREFILL))
    [call], marlin = serve(experts, tokens, kernel="prefill")
    out, workspace, products = (call.kwargs[name] for name in ("out", "workspace", "products"))
    assert not marlin
    assert len(workspace) >= moe.prefill_workspace_bytes(tokens, 8, 6144, width)
    assert len(products) >= 8 * out.nbytes
    assert workspace.data_ptr() == out.data_ptr() + out.nbytes


@pytest.mark.parametrize("batch", [{"tokens": 256}, {"tokens": 300, "ids_type": torch.int64}])
def test_the_prefill_switch_leaves_other_batches_to_marlin(reports, batch):
    experts = layer(on=(PREFILL,))
    assert reports("prefill-moe") == [(True, "257 to 32768 tokens")]
    assert [len(calls) for calls in serve(experts, kernel="prefill", **batch)] == [0, 1]


def test_each_switch_says_that_it_falls_back(reports):
    experts = layer(count=128, on=(DECODE, PREFILL))
    [(active, why)] = reports("decode-moe")
    assert not active and "128 experts" in why and reports("prefill-moe") == reports("decode-moe")
    assert [len(calls) for calls in serve(experts, 300, kernel="prefill")] == [0, 1]


def test_a_model_that_wants_unsummed_rows_gets_marlin():
    experts = layer()
    experts.post_gemm2_hook = print
    assert [len(calls) for calls in serve(experts, 4)] == [0, 1]


def assert_falls_back(experts, reports, reason):
    [(active, why)] = reports("decode-moe")
    assert not active and reason in why
    assert [len(calls) for calls in serve(experts, 4)] == [0, 1]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"count": 128}, "of 128 experts"),
        ({"width": 1024}, "6144 x 1024"),
        ({"hidden_dim": 7168}, "7168 x 512"),
        ({"experts_per_token": 9}, "top 9"),
        ({"in_dtype": torch.float16}, "torch.float16"),
        ({"use_ep": True}, "expert parallelism"),
        ({"is_lora_enabled": True}, "LoRA"),
        ({"activation": MoEActivation.GELU}, "SwiGLU"),
        ({"swiglu_limit": 7.0}, "SwiGLU"),
        ({"has_bias": True}, "biases"),
    ],
)
def test_other_layers_fall_back_and_say_why(reports, changes, reason):
    assert_falls_back(layer(**changes), reports, reason)


def test_other_gpus_fall_back(reports, monkeypatch):
    monkeypatch.setitem(pretend_gpu.CAPABILITY, "value", (8, 9))
    assert_falls_back(layer(), reports, "not an H100 or H200")


def test_a_missing_library_falls_back(reports, monkeypatch):
    monkeypatch.setattr(_library, "load", mock.Mock(side_effect=_library.LibraryError("_moe.so is missing")))
    assert_falls_back(layer(), reports, "_moe.so is missing")


def scratch_elements(experts, tokens):
    shapes = experts.workspace_shapes(tokens, 512, 6144, 8, 168, 168, None, MoEActivation.SILU)
    return sum(math.prod(shape) for shape in shapes)


def test_scratch_never_shrinks_with_the_batch_and_is_marlins_from_1024_tokens():
    ours, marlin = layer(on=(DECODE, PREFILL)), layer(cls=MarlinExperts)
    sizes = [scratch_elements(ours, tokens) for tokens in range(1025)]
    assert sizes == sorted(sizes)
    for tokens in (1024, 8384):
        assert scratch_elements(ours, tokens) == scratch_elements(marlin, tokens)


@pytest.mark.parametrize("highest", [126, 100, 7])
def test_the_gpu_tests_pack_scales_as_vllm_does(monkeypatch, highest):
    experts = random_experts(2, 256, 64, "cpu")
    for part in experts:
        part.scales.view(torch.uint8).random_(highest + 1)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", lambda b_q_weight, **_: b_q_weight)
    shape = mock.Mock(
        num_experts=2, hidden_size=256, intermediate_size_per_partition=64, params_dtype=torch.bfloat16
    )
    loaded = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(shape, *experts.gate_up, *experts.down, True)
    for part, (_, scales, global_scales) in zip(experts, (loaded[:3], loaded[3:]), strict=True):
        our_scales, our_global_scales = marlin_moe.pack_scales(part)
        assert torch.equal(our_scales.view(torch.uint8), scales.view(torch.uint8))
        assert torch.equal(our_global_scales, global_scales)
    assert scalar_types.float4_e2m1f.id == marlin_moe.FLOAT4_E2M1_ID
