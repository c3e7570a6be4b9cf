"""Each published shape of checkpoint through vLLM's own loader, with tensors that have no memory."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization import modelopt

from kiln_vllm.small_glm import weights
from kiln_vllm.small_glm.design import SHAPES
from kiln_vllm.small_glm.matrices import dequantize, random_matrix
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_design

patch = pytest.mark.patch("glm-published-checkpoints")
# The draft takes its head from the target, and a BF16 cache needs no scales.
UNSTORED = ("shared_head.head.", ".q_scale", ".k_scale", ".v_scale", ".prob_scale")


def design_of(shape):
    return replace(SHAPES[shape].cut(1, of=4), experts=16, vocabulary=2048)


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[patch] * SHAPES[shape].quantized_mtp) for shape in SHAPES]
)
def test_every_parameter_of_the_target_and_the_draft_is_loaded(shape, tmp_path):
    design = design_of(shape)
    config = engine_config(write_design(tmp_path, design), "-tp=1")
    with torch.device("meta"):
        tensors = list(weights.tensors(design, build_tokenizer(design.vocabulary)))
    with cpu_rank(config):
        for draft in (False, True):
            model = build(config, draft)
            missed = dict(model.named_parameters()).keys() - model.load_weights(iter(tensors))
            assert [name for name in missed if not any(part in name for part in UNSTORED)] == []


@patch
def test_fp8_experts_are_kept_from_a_marlin_that_has_no_code_for_them(tmp_path):
    config = engine_config(write_design(tmp_path, design_of("fp8")), "-tp=1")
    with cpu_rank(config):
        layers = [each for draft in (False, True) for each in build(config, draft).modules()]
    backends = [each.quant_method.fp8_backend.name for each in layers if isinstance(each, RoutedExperts)]
    assert backends == ["TRITON"] * 3


def experts_with(gate, up, **settings):
    count = len(gate)
    plain = {"activation": MoEActivation.SILU, "swiglu_limit": None, "has_bias": False}
    unread = dict.fromkeys(
        ("w13_weight", "w13_weight_scale", "w13_input_scale", "w2_weight", "w2_weight_scale")
    )
    return SimpleNamespace(
        w13_weight_scale_2=torch.tensor([gate, up]).T.contiguous(),
        w2_weight_scale_2=torch.full((count,), 1e-4),
        w2_input_scale=torch.full((count,), 0.01),
        moe_config=SimpleNamespace(**plain | settings),
        **unread,
    )


class ConvertedError(Exception):
    """Carries what vLLM would have repacked on the GPU."""


def given_to_the_kernel(layer, monkeypatch):
    def convert(**arguments):
        raise ConvertedError(arguments)

    monkeypatch.setattr(modelopt, "convert_to_nvfp4_moe_kernel_format", convert)
    method = object.__new__(modelopt.ModelOptNvFp4FusedMoE)
    vars(method).update(moe=SimpleNamespace(is_act_and_mul=True), per_token_activation=False)
    vars(method).update(nvfp4_backend=None, use_a16=True, csf_scales=None)
    with pytest.raises(ConvertedError) as caught:
        method.process_weights_after_loading(layer)
    return caught.value.args[0]


@patch
def test_experts_with_unequal_gate_and_up_scales_compute_the_same_function(monkeypatch):
    gates, ups = [1e-4, 2e-4, 3e-4, 0.0, 1e-4], [1e-4, 5e-4, 1e-4, 1e-4, 0.0]
    given = given_to_the_kernel(experts_with(gates, ups), monkeypatch)
    matrices, x = [random_matrix("nvfp4", 64, 64) for _ in range(3)], torch.randn(5, 64)

    def expert(*scales):
        gate, up, down = (
            dequantize(m | {"weight_scale_2": s}) for m, s in zip(matrices, scales, strict=True)
        )
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    for gate, up, one, down in zip(gates, ups, given["w13_scale_2"], given["w2_scale_2"], strict=True):
        torch.testing.assert_close(expert(one, one, down), expert(gate, up, 1e-4))
    # A kernel that quantizes its activations must find them in the range that was calibrated.
    torch.testing.assert_close(given["a2_scale"][:3], torch.tensor([0.01, 0.004, 0.03]))


@patch
@pytest.mark.parametrize("settings", [{"swiglu_limit": 7.0}, {"has_bias": True}])
def test_unequal_scales_are_refused_where_they_cannot_be_folded(monkeypatch, settings):
    with pytest.raises(ValueError, match="different global scales"):
        given_to_the_kernel(experts_with([1e-4], [2e-4], **settings), monkeypatch)
