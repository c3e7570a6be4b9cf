"""The float32 reference that kiln-selftest trusts, against Transformers' own GLM."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

from kiln_vllm.selftest import answers
from kiln_vllm.selftest.numbers import Sample
from kiln_vllm.small_glm import reference
from kiln_vllm.small_glm.checkpoint import write_checkpoint
from kiln_vllm.small_glm.matrices import dequantize
from tests.vllm.support.tiny_glm import tiny

TOKENS = list(range(300, 1500, 20))


def in_transformers(design, folder):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"], config["num_experts"]
    model = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**config)).float().eval()
    stored = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}

    def matrix(module):
        parts = ("weight", "weight_scale", "weight_scale_2", "weight_scale_inv")
        return dequantize(
            {part: stored[f"{module}.{part}"] for part in parts if f"{module}.{part}" in stored}
        )

    def value(name):
        module, _, part = name.rpartition(".")
        if not module.endswith(".experts"):
            return matrix(module) if part == "weight" else stored[name]
        names = ["down_proj"] if part == "down_proj" else ["gate_proj", "up_proj"]
        experts = range(design.experts)
        return torch.stack([torch.cat([matrix(f"{module}.{n}.{each}") for each in names]) for n in experts])

    model.load_state_dict({name: value(name) for name in model.state_dict()})
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)


@pytest.fixture(scope="module", params=["nvfp4", "fp8"])
def served(request, tmp_path_factory):
    """A checkpoint, and what a sound server would say of it."""
    design, folder = tiny(request.param), tmp_path_factory.mktemp("tiny")
    write_checkpoint(design, folder)
    table = in_transformers(design, folder)
    rows = {
        n: dict(zip(*(each.tolist() for each in row.topk(5)[::-1]), strict=True))
        for n, row in enumerate(table)
    }
    prefill, decode = ({n: rows[n] for n in part} for part in (range(40), range(40, len(TOKENS))))
    return design, folder, table, Sample(TOKENS, prefill, decode)


def test_the_reference_agrees_with_transformers(served):
    design, folder, table, sample = served
    _, ours = reference.Reference(design, folder).log_probabilities([TOKENS[::-1][:7], TOKENS])
    assert (ours - table).abs().max() < 0.002
    assert answers.check_numbers([sample], design, folder, answers.BF16_ERROR).status == "ok"


@pytest.mark.parametrize("fault", ["no routed experts", "no rotation"])
def test_a_model_that_computes_something_else_fails_the_check(served, monkeypatch, fault):
    design, folder, _, sample = served
    if fault == "no rotation":
        monkeypatch.setattr(reference, "_rotate", lambda x, positions: x)
    else:
        monkeypatch.setattr(reference.d, "ROUTED_SCALE", 0)
    finding = answers.check_numbers([sample], design, folder, answers.QUANTIZED_ERROR)
    assert finding.status == "fail"
    assert "RMS from float32" in finding.detail


def test_a_nan_fails_the_check(served):
    design, folder, _, sample = served
    broken = Sample(sample.tokens, sample.prefill, sample.decode | {45: {300: float("nan")}})
    assert answers.check_numbers([broken], design, folder, answers.BF16_ERROR).status == "fail"
