"""benchmarks/sampling.py in Triton's interpreter. The clock and the top-p kernels are stood in for."""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch
from flashinfer import sampling as flashinfer

from kiln_kernels import _timing
from tests.support.speculation import prepare_the_interpreter

SMALL = ["--requests=1", "--vocabulary=500"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("sampling")


@pytest.fixture
def outputs(script, monkeypatch):
    """What each piece of timed work gave. The first takes 100 us, the next 200, and so on."""
    results, signature = {}, inspect.signature(flashinfer.top_p_renorm_probs)

    def renormalize(*args):
        given = signature.bind(*args).arguments
        return script.apply_top_k_top_p_pytorch(given["probs"].log(), None, given["top_p"]).softmax(-1)

    def time_graphs(graphs, rounds):
        results.update(graphs)
        return {name: 100.0 * number for number, name in enumerate(graphs, 1)}

    prepare_the_interpreter(monkeypatch)
    monkeypatch.setattr(script, "apply_top_k_top_p", script.apply_top_k_top_p_pytorch)
    monkeypatch.setattr(script, "gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H200")
    monkeypatch.setattr(flashinfer, "softmax", lambda logits: logits.float().softmax(-1))
    monkeypatch.setattr(flashinfer, "top_p_renorm_probs", renormalize)
    monkeypatch.setattr(_timing, "capture", lambda work: work())
    monkeypatch.setattr(_timing, "time_graphs", time_graphs)
    return results


def test_each_phase_samples_from_the_nucleus_and_the_bound_adds_the_gather(script, outputs, capsys):
    script.main([*SMALL, "--gather-us=30", "--json"])
    results = json.loads(capsys.readouterr().out)
    [row] = results["results"]
    phases = [result for name, result in outputs.items() if name.startswith(script.PHASE)]
    assert len(phases) == 3
    for tokens, [count] in phases:
        assert count > 0 and outputs["vLLM's top-p"][range(count), tokens[0, :count]].isfinite().all()
    assert (row["gathered_bytes"], row["most_saved_us"]) == (4 * 375 * 2, 400 + 30)
    assert "| 2% of a step of, in ms | 21.5 |" in script.markdown(results)
    assert script.most_saved_us(row | {"gathered_bytes": 9e6}, None) == 400 + 20


def test_a_top_p_that_cuts_nothing_is_not_timed(script, outputs, monkeypatch):
    monkeypatch.setattr(flashinfer, "top_p_renorm_probs", lambda probs, *_: probs)
    with pytest.raises(SystemExit, match=r"AIR top-p, deterministic moves 0\.0[45]"):
        script.main(SMALL)
    assert not outputs


def test_bad_options_and_no_gpu_are_named(script, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main(["--gather-us=30"])
    assert "--gather-us needs 3 times" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="no CUDA GPU is visible"):
        script.main([])
