"""The draft-nvfp4 arm, through vLLM's model classes and loader. Only Marlin's repacking is stood in for."""

from dataclasses import replace

import pytest
import torch
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts

from kiln_vllm.features.draft_nvfp4 import quantize
from kiln_vllm.small_glm import weights
from kiln_vllm.small_glm.matrices import dequantize
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.vllm.support.cpu_ranks import on_each_rank
from tests.vllm.support.glm_in_vllm import (
    PROFILES,
    build,
    cpu_rank,
    engine_config,
    write_config,
    write_design,
)
from tests.vllm.support.tiny_glm import tiny

DESIGN = tiny("nvfp4", layers=2, hidden=128, kv_rank=512, experts=8, expert_width=256)
EXPERTS = f"model.layers.{DESIGN.layers}.mlp.experts."
PARTS = ("weight", "weight_scale", "weight_scale_2")
HELD = [f"{matrix}_{part}" for matrix in ("w13", "w2") for part in PARTS]


@pytest.fixture(autouse=True)
def log(monkeypatch, reports):
    monkeypatch.setenv(quantize.FEATURE.switch, PROFILES["draft-nvfp4"]["env"][quantize.FEATURE.switch])
    for name in PROFILES["default"]["env"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(_custom_ops, "gptq_marlin_repack", lambda b_q_weight, **_: b_q_weight)
    return lambda: reports("draft-nvfp4")


@pytest.fixture(scope="module")
def checkpoint():
    torch.manual_seed(0)
    tensors = dict(weights.tensors(DESIGN, build_tokenizer(DESIGN.vocabulary)))
    # Up is larger than gate, one rank alone holds an expert's largest weights, and another expert is dead.
    tensors[f"{EXPERTS}0.up_proj.weight"] *= 4
    tensors[f"{EXPERTS}1.gate_proj.weight"][-1, 0] = tensors[f"{EXPERTS}1.down_proj.weight"][0, -1] = -1
    tensors[f"{EXPERTS}2.down_proj.weight"].zero_()
    return tensors


def configure(folder, *flags, design=DESIGN):
    return engine_config(write_design(folder, design), "-tp=1", *flags, arm="draft-nvfp4")


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def load(config, tensors, draft=True):
    model = build(config, draft, device="cpu")
    for parameter in model.parameters():
        parameter.data.zero_()
    model.load_weights(iter(tensors.items()))
    for layer in experts_of(model):
        layer.quant_method.process_weights_after_loading(layer)
    return model


def bits(tensor):
    return tensor.data.flatten().view(torch.uint8)


def exported(tensors):
    """The checkpoint with the draft's experts in NVFP4, quantized whole and before any rank sees them."""
    result = dict(tensors)
    for expert in range(DESIGN.experts):
        for names in (["gate_proj", "up_proj"], ["down_proj"]):
            modules = [f"{EXPERTS}{expert}.{name}" for name in names]
            whole = torch.cat([tensors[f"{module}.weight"] for module in modules])
            codes, scales, one_scale = (part[0] for part in quantize.quantize(whole[None], ranks=1))
            for module, *parts in zip(
                modules, codes.chunk(len(names)), scales.chunk(len(names)), strict=True
            ):
                stored = zip((*PARTS, "input_scale"), (*parts, one_scale, torch.ones(())), strict=True)
                result |= {f"{module}.{part}": value for part, value in stored}
    return result


def test_the_quantized_experts_are_near_the_checkpoints(checkpoint):
    stored = exported(checkpoint)
    for name in (name for name in checkpoint if name.startswith(EXPERTS)):
        ours = dequantize({part: stored[name.removesuffix("weight") + part] for part in PARTS})
        # NVFP4 leaves normally distributed weights an error of 9.5%.
        assert (ours - checkpoint[name]).norm() <= 0.1 * checkpoint[name].float().norm()


def test_only_the_drafts_experts_change(checkpoint, tmp_path, monkeypatch, log):
    def parameters(switch):
        monkeypatch.setenv(quantize.FEATURE.switch, switch)
        config = configure(tmp_path)
        with cpu_rank(config):
            models = [load(config, checkpoint, draft) for draft in (False, True)]
        return {
            f"{n}.{name}": bits(p) for n, model in enumerate(models) for name, p in model.named_parameters()
        }

    before, after = parameters("0"), parameters("1")
    changed = [name for name in after if name not in before or not torch.equal(before[name], after[name])]
    assert before.keys() <= after.keys()
    layer = f"1.model.layers.{DESIGN.layers}.mtp_block.mlp.experts.routed_experts"
    assert sorted(changed) == [f"{layer}.{name}" for name in sorted(HELD)]
    # A weight goes from two bytes to four bits and a sixteenth of a scale. An expert has two global scales.
    count = DESIGN.experts * 3 * DESIGN.hidden * DESIGN.expert_width
    freed = sum(map(len, before.values())) - sum(map(len, after.values()))
    assert freed == count * (2 - 9 / 16) - 8 * DESIGN.experts
    assert [active for active, _ in log()] == [True]


def test_each_of_four_ranks_holds_what_it_would_of_an_nvfp4_checkpoint(checkpoint, tmp_path):
    ours = configure(tmp_path / "ours", "-tp=4")
    theirs = configure(tmp_path / "theirs", "-tp=4", design=replace(DESIGN, quantized_mtp=True))
    stored = exported(checkpoint)

    def held(config, tensors):
        with set_current_vllm_config(config):
            [layer] = experts_of(load(config, tensors))
        kernel = layer.quant_method.moe_kernel.fused_experts
        read = [getattr(layer, name) for name in HELD]
        read += [kernel.w1_scale, kernel.g1_alphas, kernel.w2_scale, kernel.g2_alphas]
        return type(kernel).__name__, [(t.dtype, t.shape, bits(t).numpy().tobytes()) for t in read]

    for quantized, loaded in on_each_rank(ours, lambda: (held(ours, checkpoint), held(theirs, stored))):
        assert quantized == loaded and quantized[0] == "MarlinExperts"


def test_the_real_models_rank_frees_over_two_gigabytes(tmp_path, log):
    config = engine_config(write_config(tmp_path, moe_intermediate_size=512), "-tp=1", arm="draft-nvfp4")
    with cpu_rank(config):
        [layer] = experts_of(build(config, draft=True))
    first = [weight[:1] for weight in (layer.w13_weight, layer.w2_weight)]
    one = [quantize.quantize(torch.ones_like(weight, device="cpu"), ranks=1) for weight in first]
    after = len(layer.w13_weight) * sum(part.nbytes for parts in one for part in parts)
    assert round((layer.w13_weight.nbytes + layer.w2_weight.nbytes - after) / 1e9, 2) == 2.28


def test_with_the_default_arms_switches_the_draft_gets_kilns_kernels(tmp_path, monkeypatch):
    for name, value in PROFILES["default"]["env"].items():
        monkeypatch.setenv(name, value)
    config = configure(tmp_path)
    with cpu_rank(config):
        [layer] = experts_of(build(config, draft=True))
    assert layer.quant_method.experts_cls.__name__ == "Sm90Experts"


@pytest.mark.parametrize(
    ("flags", "changes", "reason"),
    [
        (["--speculative-config=None"], {}, "no MTP layer"),
        ([], {"quantized_mtp": True}, "quantized already"),
        (["--moe-backend=triton"], {}, "triton, not marlin"),
    ],
)
def test_a_switch_that_can_do_nothing_says_so(tmp_path, log, flags, changes, reason):
    config = configure(tmp_path, *flags, design=replace(DESIGN, **changes))
    with cpu_rank(config):
        layers = experts_of(build(config, draft=config.speculative_config is not None))
    assert not any(isinstance(layer.quant_method, quantize.MarlinNvfp4Method) for layer in layers)
    [(active, why)] = log()
    assert not active and reason in why
