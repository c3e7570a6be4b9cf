"""Which layers and batches vLLM gives to kiln's decode GEMM. The models are real; the GPU is stood in for."""

import xml.etree.ElementTree as ET
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from kiln_kernels import _library, _plot, gemm
from kiln_kernels.gemm import _plans, _tuned, benchmark
from kiln_kernels.gemm._shapes import SHAPES
from kiln_vllm.features.decode_gemm import linear
from kiln_vllm.features.decode_gemm.model import enable
from tests.vllm.support import glm_in_vllm, pretend_gpu

SWITCH = "VLLM_GLM52_SM90_FUSED_A_GEMM"


@pytest.fixture(autouse=True)
def library(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setattr(_library, "load", mock.Mock())
    return _library.load


@pytest.fixture
def log(reports):
    return lambda: reports("decode-gemm")


def build(folder, ranks=4, draft=False, **changes):
    """One dense and one MoE layer, as wide as one of `ranks` tensor-parallel ranks holds them."""
    sizes = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 2048 // ranks}
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 64 // ranks)
    glm_in_vllm.write_config(folder, **sizes | changes)
    flags = ("--tensor-parallel-size=1", "--skip-tokenizer-init")
    config = glm_in_vllm.engine_config(folder, *flags, without=["reasoning_parser"])
    with glm_in_vllm.cpu_rank(config):
        return glm_in_vllm.build(config, draft)


def routed(model):
    """Each switched layer's own name, and the shape that it was taken for."""
    found = {}
    for name, layer in model.named_modules():
        chosen = getattr(layer, "decode_gemm", None) or getattr(
            getattr(layer, "quant_method", None), "gemm", None
        )
        if chosen:
            found[name.rpartition(".")[2]] = chosen.shape.name
    return found


TP4 = {
    "fused_qkv_a_proj": "qkv-a",
    "q_b_proj": "q-b",
    "wq_b": "q-b",
    "wk_weights_proj": "indexer-key",
    "kv_b_proj": "kv-b",
    "o_proj": "o",
    "gate": "router",
    "gate_up_proj": "shared-up",
    "down_proj": "shared-down",
}


def test_every_projection_of_a_tp4_rank_is_switched_and_one_line_says_so(tmp_path, log):
    assert routed(build(tmp_path)) == TP4
    shapes = "indexer-key, kv-b, o, q-b, qkv-a, router, shared-down, shared-up"
    assert log() == [(True, f"up to 64 tokens, for {shapes}")]


def test_so_is_a_tp2_rank_of_the_unpruned_model(tmp_path):
    wider = ("q_b_proj", "kv_b_proj", "o_proj", "gate_up_proj", "down_proj")
    expected = TP4 | {name: f"{TP4[name]}-tp2" for name in wider} | {"gate": "router-256"}
    assert routed(build(tmp_path, ranks=2, n_routed_experts=256)) == expected


def test_so_is_the_draft_model(tmp_path):
    draft = build(tmp_path, draft=True)
    assert routed(draft) == TP4
    gate = draft.model.layers["2"].mtp_block.mlp.gate
    assert (gate.out_dtype, gate.decode_gemm.shape.out_dtype) == (torch.float32, torch.float32)


def test_quantized_projections_keep_their_own_kernels(tmp_path):
    assert set(routed(build(tmp_path, shape="fp8"))) == {"gate", "wk_weights_proj"}


def test_nothing_changes_with_the_switch_off(tmp_path, monkeypatch, log, library):
    monkeypatch.delenv(SWITCH)
    assert (routed(build(tmp_path)), log(), library.call_count) == ({}, [], 0)


def test_another_model_of_the_same_shapes_is_untouched(tmp_path, log):
    model = build(tmp_path, architectures=["DeepseekV32ForCausalLM"], model_type="deepseek_v32")
    assert (routed(model), log()) == ({}, [])


@pytest.mark.parametrize(
    "cause", ["not an H100", "bfloat16", "VLLM_BATCH_INVARIANT", "_gemm.so", "tuned shape"]
)
def test_a_switch_that_cannot_be_honoured_reports_the_cause(tmp_path, cause, monkeypatch, log, library):
    glm_in_vllm.write_config(tmp_path, num_hidden_layers=2, first_k_dense_replace=1)
    config = glm_in_vllm.engine_config(tmp_path, "-tp=1")
    with glm_in_vllm.cpu_rank(config), mock.patch.dict("os.environ", {SWITCH: "0"}):
        built = glm_in_vllm.build(config)
    if cause == "not an H100":
        monkeypatch.setitem(pretend_gpu.CAPABILITY, "value", (10, 0))
    if cause == "bfloat16":
        config.model_config.dtype = torch.float16
    if cause == "VLLM_BATCH_INVARIANT":
        monkeypatch.setenv(cause, "1")
    if cause == "_gemm.so":
        library.side_effect = _library.LibraryError("_gemm.so is missing")
    enable(built.lm_head if cause == "tuned shape" else built, config)
    [(active, why)] = log()
    assert not active and cause in why
    assert routed(built) == {}


@pytest.fixture
def launches(monkeypatch):
    """Makes CPU tensors pass for GPU ones, and the kernel write 7s. Lists the token counts that it took."""
    taken = []

    def run(plan, out, x, weight, dependent_launch):
        taken.append(len(x))
        out.fill_(7)

    monkeypatch.setattr(_plans.Plan, "run", run)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    return taken


def ones(*size, dtype=torch.bfloat16):
    return torch.ones(*size, dtype=dtype)


@pytest.mark.parametrize(
    ("x", "bias", "ours"),
    [
        pytest.param(ones(1, 512), None, True, id="1 token"),
        pytest.param(ones(64, 512), None, True, id="64 tokens"),
        pytest.param(ones(40, 640)[:, 64:576], None, True, id="aligned slice"),
        pytest.param(ones(0, 512), None, False, id="no tokens"),
        pytest.param(ones(65, 512), None, False, id="65 tokens"),
        pytest.param(ones(4, 512), ones(6144), False, id="bias"),
        pytest.param(ones(2, 2, 512), None, False, id="three dimensions"),
        pytest.param(ones(4, 640)[:, 1:513], None, False, id="unaligned start"),
        pytest.param(ones(4, 516)[:, :512], None, False, id="unaligned rows"),
        pytest.param(ones(512, 8).T, None, False, id="transposed"),
        pytest.param(ones(1, 512).expand(4, -1), None, False, id="one row repeated"),
    ],
)
def test_a_projection_takes_what_the_kernel_can_and_leaves_the_rest(launches, x, bias, ours):
    method = linear.DecodeLinearMethod(linear.DecodeGemm(SHAPES["shared-down"]))
    with mock.patch.object(UnquantizedLinearMethod, "apply") as stock:
        out = method.apply(mock.Mock(weight=ones(6144, 512)), x, bias)
    if ours:
        assert torch.equal(out, 7 * ones(len(x), 6144))
    else:
        assert out is stock.return_value and not launches


def test_a_range_of_tokens_with_no_plan_is_left_to_the_stock_path(launches, monkeypatch):
    monkeypatch.delitem(_tuned.PLANS["shared-down"], 16)
    product, weight = linear.DecodeGemm(SHAPES["shared-down"]), ones(6144, 512)
    for tokens in (8, 9, 16, 17):
        product(ones(tokens, 512), weight)
    assert launches == [8, 17]


def test_the_router_returns_float32_logits_and_keeps_its_tiers_for_prefill(tmp_path, launches):
    gate = build(tmp_path).model.layers[1].mlp.gate.to_empty(device="cpu")
    logits, _ = gate(ones(40, 6144))
    assert logits.dtype == torch.float32 and torch.equal(logits, torch.full((40, 168), 7.0))
    with mock.patch("torch.mm") as cublas:
        assert gate(ones(65, 6144))[0] is cublas.return_value
    assert gate.decode_gemm(ones(1, 6144), gate.weight) is None


@pytest.mark.parametrize(
    ("x", "weight"), [((65, 512), (6144, 512)), ((4, 64), (64, 64)), ((512,), (6144, 512))]
)
def test_linear_names_a_case_that_it_has_no_plan_for(x, weight):
    with pytest.raises(ValueError, match=rf"no decode GEMM for x \({x[0]},"):
        gemm.linear(ones(*x), ones(*weight))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tokens", "0"], "'0' is not a count or a range within 1-64"),
        (["--tokens", "4,60-65"], "'60-65' is not a count"),
        (["--tokens", "8-4"], "'8-4' is not a count"),
        (["--tokens", "4,"], "'' is not a count"),
        (["--shapes", "o,qkv"], "'qkv' is none of qkv-a, q-b,"),
        (["--rounds", "0"], "'0' is not a positive whole number"),
        (["--out", f"{__file__}/report"], "is not a folder"),
    ],
)
def test_the_benchmark_refuses_bad_arguments_before_it_runs(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        benchmark.main(words)
    assert message in capsys.readouterr().err


def test_the_benchmark_says_that_it_needs_a_gpu():
    with pytest.raises(SystemExit, match="no CUDA GPU is visible"):
        benchmark.main(["--tokens", "1-3, 40", "--shapes", "all"])


@pytest.mark.parametrize(
    ("shape", "us", "error", "faults"),
    [
        ("o", {"kiln": 2, "cublas": 3}, 1.05, 0),
        ("o", {"kiln": 4, "cublas": 3}, 1.05, 1),
        ("o", {"kiln": 2, "cublas": 3}, 1.15, 1),
        ("o", {"kiln": 2, "cublas": 3}, torch.nan, 1),
        ("router", {"kiln": 2, "cublas": 3, "upstream": 1}, 1, 1),
        ("qkv-a", {"kiln": 2, "cublas": 3, "upstream": 1}, 1, 0),
    ],
)
def test_the_benchmark_faults_what_is_slower_than_stock_or_less_exact(shape, us, error, faults):
    assert (
        len(list(benchmark.Result(shape, 4, us, {"kiln": error, "cublas": 1}, routed=True).faults()))
        == faults
    )


def test_the_plot_keeps_text_as_text_and_puts_slower_points_higher():
    chart = ET.fromstring(_plot.svg("<a & b>", {"o": {"kiln": {4: 1.0, 40: 2.5}}}))
    assert chart.find("{*}text").text == "<a & b>"
    first, second = (point.split(",") for point in chart.find(".//{*}polyline").get("points").split())
    assert float(first[0]) < float(second[0]) and float(first[1]) > float(second[1])
