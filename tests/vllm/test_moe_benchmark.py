"""The MoE benchmark's options, report and verdict, with the measuring stood in for."""

import contextlib
import json
from xml.etree import ElementTree

import pytest
import torch

from kiln_kernels import _timing, fused
from kiln_kernels.fused._workload import SCORES, random_scores
from kiln_kernels.moe import _layers, _synthetic, benchmark


@pytest.fixture
def measured(monkeypatch):
    """What every case will measure. A test may change it."""
    figures = {"us": {"kiln": 200.0, "marlin": 300.0}, "error": {"kiln": 0.002, "marlin": 0.004}}

    def measure(layers, experts, tokens, routing, ceilings, rounds):
        return {"routing": routing, "tokens": tokens, "experts_hit": 145, "floor_us": 180.0, **figures}

    def load(backend, experts, top_k):
        if backend == "humming":
            raise OSError("no NVRTC")

    monkeypatch.setattr(_timing, "require_hopper", lambda _: None)
    monkeypatch.setattr(_timing, "machine", lambda _: {"gpu": "H200 <SXM>"})
    monkeypatch.setattr(_timing, "memory_bandwidth", lambda: 4e6)
    monkeypatch.setattr(_timing, "matrix_rate", lambda: 8e8)
    monkeypatch.setattr(_synthetic, "random_experts", lambda *_: None)
    monkeypatch.setattr(_layers, "serving", contextlib.nullcontext)
    monkeypatch.setattr(_layers, "load", load)
    monkeypatch.setattr(benchmark, "_measure", measure)
    return figures


def test_the_report_has_every_case_and_says_why_humming_is_absent(measured, tmp_path):
    assert benchmark.main(["--tokens", "4,39-40", "--tp", "4", "8", "--out", str(tmp_path / "new")]) == 0
    report = json.loads((tmp_path / "new/moe.json").read_text())
    assert [(row["tp"], row["routing"], row["tokens"]) for row in report["results"]] == [
        (tp, routing, tokens)
        for tp in (4, 8)
        for routing in ("real", "uniform", "skewed")
        for tokens in (4, 39, 40)
    ]
    assert (report["schema"], report["skipped"]) == (1, {"humming": "OSError: no NVRTC"})
    assert (
        "NVFP4 expert layer, H200 <SXM>" in ElementTree.parse(tmp_path / "new/moe.svg").getroot().itertext()
    )


def test_with_the_real_load_40_tokens_reach_129_of_168_experts():
    torch.manual_seed(0)
    hit = [len(_synthetic.random_routes(40, 168, 8, "real", "cpu")[0].unique()) for _ in range(200)]
    assert sum(hit) / len(hit) == pytest.approx(129, abs=1.5)


@pytest.mark.parametrize("kind", SCORES)
def test_the_indexers_scores_tie_at_the_edge_of_the_selection_unless_they_are_distinct(kind):
    torch.manual_seed(0)
    [row] = random_scores(1, 65536, kind, "cpu")[:, :65536]
    ties = (row == row.topk(fused.SELECTED).values[-1]).sum()
    assert (ties > 500) == (kind != "distinct")


@pytest.mark.parametrize(
    ("figure", "value", "message"),
    [
        ("us", 301.0, "takes 301.0 us"),
        ("error", 0.0045, "error of 0.0045"),
        ("error", float("nan"), "of nan"),
    ],
)
def test_losing_to_marlin_fails(measured, capsys, figure, value, message):
    measured[figure]["kiln"] = value
    assert benchmark.main(["--tokens", "40", "--no-humming"]) == 1
    assert message in capsys.readouterr().err


def test_losing_to_humming_fails(measured, capsys):
    measured["us"]["humming"] = 199.0
    assert benchmark.main(["--tokens", "257"]) == 1
    assert "and Humming 199.0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--tokens", "32769"], "within 1-32768"),
        (["--tp", "2"], "choice"),
        (["--out", __file__], "not a folder"),
    ],
)
def test_bad_options_are_refused_before_measuring(capsys, argv, message):
    with pytest.raises(SystemExit) as stop:
        benchmark.main(argv)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
