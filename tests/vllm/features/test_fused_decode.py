"""Which parts of the real model the arm fused-decode takes over, and which steps it leaves to vLLM."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kiln.formats import server_log
from kiln_kernels import _library
from kiln_kernels.fused import _indexer, _part, _vllm
from kiln_vllm.small_glm.design import SHAPES
from tests.vllm.support.glm_in_vllm import PROFILES, build, cpu_rank, engine_config, write_design

ARM = "fused-decode"


@pytest.fixture
def seen(monkeypatch):
    """Stands in for the GPU kernels and the log."""
    seen = SimpleNamespace(library=mock.Mock(), log=mock.Mock())
    monkeypatch.setattr(_library, "load", lambda name: seen.library)
    monkeypatch.setattr(_indexer, "served", set())
    for module in (_part, _vllm):
        monkeypatch.setattr(module, "logger", seen.log)
    return seen


@pytest.fixture
def model(tmp_path, monkeypatch, seen):
    """A small GLM at the shapes of one rank."""

    def make(*flags, of=4, draft=False, **env):
        env = PROFILES[ARM]["env"] | env
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        folder = write_design(tmp_path, SHAPES["nvfp4"].cut(1, of=of), num_experts=None)
        config = engine_config(folder, "-tp=1", *flags, arm=ARM, env=env)
        with cpu_rank(config), mock.patch.object(_vllm, "enable"):  # which only the arm's own vLLM calls
            built = build(config, draft)
        _vllm.enable(built, config)
        return built.model

    return make


def lines(method):
    return {call.args[0] % call.args[1:] for call in method.call_args_list}


def taken(layer):
    return {name for name, part in layer.named_children() if "forward" in vars(part)}


NORMS = {"input_layernorm", "post_attention_layernorm"}


def test_every_part_of_the_target(model, seen):
    layers = model().layers
    assert taken(layers[0]) == {"self_attn", *NORMS}  # a dense layer
    assert taken(layers[-1]) == {"self_attn", "mlp", *NORMS}
    assert _indexer.served == {layers[0].self_attn.indexer.k_cache.prefix}
    assert lines(seen.log.info_once) == {
        "Using kiln's fused decode kernels up to 64 tokens for: "
        "indexer; norms; router and shared expert; steps before attention"
    }
    assert not lines(seen.log.warning_once)


def test_the_draft_keeps_its_experts(model, seen):
    [layer] = model(draft=True).layers.values()
    assert taken(layer.mtp_block) == {"self_attn", *NORMS}
    assert _indexer.served and not lines(seen.log.warning_once)


def test_switched_off(model, seen):
    assert not taken(model(KILN_FUSED_DECODE="0").layers[-1])
    assert not _indexer.served and not seen.log.mock_calls


@pytest.mark.parametrize(
    ("settings", "left", "reason"),
    [
        ({"of": 8}, NORMS, "steps before attention to vLLM: a rank has 8 heads, not 16"),
        ({"VLLM_GLM52_SM90_FUSED_A_GEMM": "0"}, NORMS, "its projections do not run on the decode GEMM"),
        ({"VLLM_GLM52_SM90_FUSED_MOE": "0"}, {"self_attn", *NORMS}, "VLLM_GLM52_SM90_FUSED_MOE is off"),
    ],
)
def test_a_part_that_is_left_to_vllm_says_why_and_fails_no_gate(model, seen, settings, left, reason):
    assert taken(model(**settings).layers[-1]) == left
    said = lines(seen.log.warning_once)
    assert any(reason in line for line in said)
    assert not any(server_log.fault_in(f"WARNING 12-25 10:00:00 [_part.py:1] {line}") for line in said)


def test_with_no_part_in_use_the_gate_fails(model, seen):
    assert not taken(model("--enable-expert-parallel").layers[-1])
    [line] = lines(seen.log.warning_once)
    assert server_log.fault_in(f"WARNING 12-25 10:00:00 [_vllm.py:1] {line}")


def test_a_chosen_top_k_backend_is_kept(model, seen):
    model('--kernel-config={"sparse_indexer_topk_backend": "persistent"}')
    assert not _indexer.served
    assert any("indexer to vLLM: a top-k backend" in line for line in lines(seen.log.warning_once))


@pytest.mark.parametrize(
    ("tokens", "has_residual", "ours"), [(64, True, True), (65, True, False), (4, False, False)]
)
def test_other_steps_reach_the_modules_own_code(seen, tokens, has_residual, ours):
    own = mock.Mock()
    norm = SimpleNamespace(forward=own, weight=None, variance_epsilon=0.1)
    _vllm._try_first(norm, _vllm._add_norm)
    x = torch.empty(tokens, 6144, dtype=torch.bfloat16)
    norm.forward(x, x.clone() if has_residual else None)
    assert (seen.library.add_norm.default.called, own.called) == (ours, not ours)


@pytest.mark.parametrize(
    ("name", "requests", "span", "page", "ours"),
    [
        ("served", 16, 4, 64, True),
        ("served", 64, 1, 64, True),
        ("served", 17, 4, 64, False),
        ("served", 2, 3, 64, False),
        ("served", 2, 4, 128, False),
        ("another", 2, 4, 64, False),
    ],
)
def test_the_indexers_steps(seen, name, requests, span, page, ours):
    _indexer.served.add("served")
    decode = SimpleNamespace(seq_lens=torch.ones(70, span), block_table=torch.ones(70, 2), indices=None)
    operands = torch.ones(requests, span, 32, 128), torch.ones(99, 32), torch.ones(3, page, 1, 132)
    assert _indexer.select(name, *operands, decode, 100, torch.ones(99, 2048)) == ours
    assert seen.library.index_top.default.called == ours
    if ours:
        shapes = [tuple(each.shape) for each in seen.library.index_top.default.call_args.args]
        assert shapes == [(64, 2048), (64, 128), (64,)]
