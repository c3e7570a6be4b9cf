"""The float32 reference and the checks of kiln-selftest, against Transformers' GLM."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as theirs

from kiln.errors import KilnError
from kiln.formats import flags
from kiln_vllm.checkpoint import folder as checkpoint_folder
from kiln_vllm.checkpoint import verdict
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.selftest import answers, numbers, parts, subject
from kiln_vllm.selftest.numbers import Sample
from kiln_vllm.selftest.reference import Reference
from kiln_vllm.small_glm import design
from kiln_vllm.small_glm.checkpoint import write_checkpoint
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.support.transformers_glm import in_transformers
from tests.vllm.support.tiny_glm import tiny

# The indexers keep 32 tokens, so that a short prompt is past their choice.
KEPT, LENGTH = 32, 100


@pytest.fixture(scope="module", params=["nvfp4", "fp8"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(design, "INDEX_TOP_K", KEPT)
        write_checkpoint(tiny(request.param, layers=4, vocabulary=15360), folder)
    return folder


@pytest.fixture(scope="module")
def tokens(model):
    return subject.Prompts(model, ordinary=False)([LENGTH], 0)[0]


def sampled(table, tokens):
    """What a server with these log-probabilities would say."""
    rows = [dict(zip(*(each.tolist() for each in row.topk(5)[::-1]), strict=True)) for row in table]
    return Sample(tokens, dict(enumerate(rows[:60])), dict(enumerate(rows[60:], 60)))


def recorded(folder, tokens, path):
    """What the recorder would save of Transformers' model, and its log-probabilities."""
    model, kept = in_transformers(folder), {}

    def keep(module, number, **how):
        def hook(_, args, kwargs, result):
            for name, pick in how.items():
                tensor = pick((args or [kwargs["hidden_states"]])[0], result)
                kept[f"{number}.{name}"] = tensor.reshape(LENGTH, -1).clone()

        module.register_forward_hook(hook, with_kwargs=True)

    for n, layer in enumerate(model.model.layers):
        keep(layer.self_attn, n, attention_in=lambda x, _: x, attention_out=lambda _, y: y[0])
        keep(layer.self_attn, n, selected=lambda _, y: y[2])
        keep(layer.mlp, n, mlp_in=lambda x, _: x, mlp_out=lambda _, y: y)
        if gate := getattr(layer.mlp, "gate", None):
            keep(gate, n, logits=lambda _, y: y[0], weights=lambda _, y: y[1], chosen=lambda _, y: y[2])
    table = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    save_file(kept, path)
    return table


def failed(model, tokens, path):
    sample, reference = sampled(recorded(model, tokens, path), tokens), Reference(model)
    found = dict(parts.check(path, [*tokens, 0], reference, quantized=False))
    found["numbers"] = answers.check_numbers([sample], reference, answers.BF16_ERROR)
    assert found.keys() == {"norms", "indexer", "attention", "router", "experts", "mlp", "ranges", "numbers"}
    return {name for name, finding in found.items() if finding.status != "ok"}


def test_the_reference_agrees_with_transformers_past_the_indexers_choice(model, tokens, tmp_path):
    _, ours = Reference(model).log_probabilities([tokens[::-1][:7], tokens])
    assert (ours - recorded(model, tokens, tmp_path / "recording")).abs().max() < 0.005
    assert failed(model, tokens, tmp_path / "recording") == set()


def old_router(right):
    def forward(self, x):
        logits, _, chosen = right(self, x)
        bias = self.e_score_correction_bias[chosen]
        scores = (logits.gather(1, chosen).sigmoid() + bias) - bias
        return logits, 2.5 * scores / (scores.sum(1, keepdim=True) + 1e-20), chosen

    return forward


FAULTS = {
    "router": (theirs.GlmMoeDsaTopkRouter, old_router),
    "indexer": (theirs.GlmMoeDsaIndexer, lambda right: lambda s, x, *a, **k: right(s, x.roll(1, 1), *a, **k)),
    "experts": (theirs.GlmMoeDsaExperts, lambda right: lambda *a: 0 * right(*a)),
}


@pytest.mark.parametrize("part", FAULTS)
def test_the_part_that_is_off_is_named_and_no_other(model, tokens, tmp_path, monkeypatch, part):
    kind, spoil = FAULTS[part]
    monkeypatch.setattr(kind, "forward", spoil(kind.forward))
    assert failed(model, tokens, tmp_path / "recording") == {part, "numbers"}


@pytest.mark.parametrize("measure", [numbers.rms, numbers.usual_rms])
def test_a_nan_fails_the_check(model, tokens, measure):
    reference = Reference(model)
    sample = sampled(reference.log_probabilities([tokens])[0], tokens)
    sample.decode[65] = {300: float("nan")}
    assert answers.check_numbers([sample], reference, answers.BF16_ERROR, measure).status == "fail"


@pytest.mark.parametrize("shape", ["nvfp4", "mixed", "fp8"])
def test_a_checkpoints_first_layers_are_one_that_can_be_served(tmp_path, shape):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    write_checkpoint(tiny(shape, layers=12, dense_layers=3, experts=8, hidden=128), whole)
    cut.mkdir()
    subject.write_first_layers(checkpoint_folder.read(whole), cut)

    serving = Serving(flags.parse(['--speculative-config={"method": "mtp"}']), None)
    assert verdict.faults(checkpoint_folder.read(cut), serving) == []
    assert json.loads((cut / "config.json").read_text())["indexer_types"] == ["full"] * 3 + ["shared"] * 2
    assert not any("layers.12" in path.read_text() for path in cut.glob("*.json"))
    for ours, source in ((4, 4), (5, 12)):
        one, other = (
            Reference(f).load(f"model.layers.{n}.mlp.gate") for f, n in ((cut, ours), (whole, source))
        )
        assert torch.equal(one["weight"], other["weight"])
    assert len(set(subject.Prompts(cut, ordinary=True)([parts.PROMPT], 0)[0])) > 200


def test_a_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(KilnError, match=r"tokenizer\.json does not load"):
        subject.Prompts(tmp_path, ordinary=True)


def test_a_model_of_whole_words_writes_what_is_read_back_as_the_same_tokens(tmp_path):
    write_checkpoint(tiny("nvfp4", layers=2, vocabulary=2048, whole_words=True), tmp_path)
    tokenizer, prompt = build_tokenizer(2048), subject.Prompts(tmp_path, ordinary=True)([LENGTH], 0)
    likely = Reference(tmp_path).log_probabilities(prompt)[0][1:].topk(20).indices.flatten().tolist()
    assert len(set(likely)) > 200 and tokenizer.encode(tokenizer.decode(likely)).ids == likely
