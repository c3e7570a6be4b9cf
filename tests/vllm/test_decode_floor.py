"""benchmarks/decode_floor.py: its bytes against a checkpoint's tensors, and its runs on a made-up clock."""

import importlib
import json
import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from kiln.formats import flags
from kiln_kernels.moe._synthetic import random_routes
from kiln_vllm.small_glm import weights
from kiln_vllm.small_glm.config import model_config
from kiln_vllm.small_glm.design import SHAPES
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.support.small_glm import FULL_DEPTH, FULL_DEPTH_ARGS

WHOLE = replace(SHAPES["nvfp4"], **FULL_DEPTH)
RANK = WHOLE.cut(1, of=4)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("decode_floor")


@pytest.mark.parametrize("shape", ["nvfp4", "uniform"])
def test_the_weights_bytes_are_those_of_the_checkpoints_tensors(script, shape):
    # With eight experts, a token reads them all.
    design = replace(SHAPES[shape].cut(1, of=4), layers=8, dense_layers=3, experts=8, vocabulary=2048)
    held = Counter()
    with torch.device("meta"):
        for name, tensor in weights.tensors(design, build_tokenizer(design.vocabulary)):
            part = re.search(r"\.experts\.|indexer|lm_head|embed|$", name)[0]
            held[name.startswith("model.layers.8."), part] += tensor.nbytes
    read, head = script.floor.step_bytes(model_config(design, [0]), 1, 1), held[False, "lm_head"]
    indexer_runs = 1 if design.shared_indexers else 3
    expected = {
        "experts": held[False, ".experts."],
        "other weights": held[False, ""] + held[False, "indexer"] + head,
        "draft's experts": 3 * held[True, ".experts."],
        "draft's other weights": 3 * (held[True, ""] + head) + indexer_runs * held[True, "indexer"],
    }
    assert {part: read[part] for part in expected} == pytest.approx(expected, rel=1e-3)


def test_the_experts_read_are_those_of_random_routes(script):
    torch.manual_seed(0)
    routes = [random_routes(40, 168, 8, "real", "cpu")[0] for _ in range(200)]
    drawn = sum(len(step.unique()) for step in routes) / len(routes)
    assert script.floor.experts_read(model_config(RANK, [0]), 40) == pytest.approx(drawn, rel=0.01)


def test_the_deep_model_reads_what_one_of_four_ranks_does(script):
    read = script.floor.step_bytes(model_config(RANK, [0]), 10, 65536, shared=16384)
    assert read == script.floor.step_bytes(model_config(WHOLE, [0]), 10, 65536, shared=16384, ranks=4)
    assert read["selected rows"] == (78 + 3) * 10 * 2048 * 1152
    assert read["indexer keys"] == (21 + 1) * (16384 + 10 * 49152) * 132


def test_its_cache_holds_the_default_prompts_and_their_longest_replies(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["decode_floor.py", "config.json"])
    args, served, reply = script.parse_arguments(), flags.parse(FULL_DEPTH_ARGS), script.timing.LONGEST_REPLY
    tokens = args.shared + max(args.requests) * (args.context - args.shared + reply)
    assert tokens * (79 * 1152 + 22 * 132) < served.number("kv-cache-memory-bytes", 0)
    assert args.context + reply <= served.number("max-model-len", 0)


@pytest.fixture
def run(script, tmp_path, monkeypatch, capsys):
    """`stock` takes 30 ms for a step, and any other arm 20."""
    config = tmp_path / "config.json"
    config.write_text(json.dumps(model_config(RANK, [0])))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["decode_floor.py", str(config), "--context=100", *words])
        script.main()
        return capsys.readouterr().out

    run.complete, run.config = mock.Mock(), config
    monkeypatch.setattr("decode.server.Server.complete", run.complete)
    monkeypatch.setattr(script.timing, "step_milliseconds", lambda arm, *_: 30 if arm.name == "stock" else 20)
    return run


def test_arms_that_run_one_after_another_share_a_report(run, tmp_path):
    keep = f"--keep={tmp_path / 'kept.json'}"
    run(keep, "stock=http://127.0.0.1:1")
    prompts = run.complete.call_args.args[0]
    assert [len({tuple(prompt[:length]) for prompt in prompts}) for length in (25, 26)] == [1, 10]
    assert {len(prompt) for prompt in prompts} == {100}
    report = run(keep, "default=http://127.0.0.1:1")
    floor = float(re.search(r"TB/s \| [\d.]+ \| ([\d.]+) \|", report)[1])
    assert "| stock | 30.00 (30.00 to 30.00), 1.00x, " in report
    assert report.endswith(f"20.00 (20.00 to 20.00), 1.50x, {floor / 20:.0%} |\n\n")

    kept = (tmp_path / "kept.json").read_bytes()
    with pytest.raises(SystemExit, match="has an arm named 'stock' already"):
        run(keep, "stock=http://127.0.0.1:1")
    with pytest.raises(SystemExit, match="another model, GPU or options"):
        run(keep, "--shared=0", "other=http://127.0.0.1:1")
    with pytest.raises(SystemExit, match="not a file that this benchmark wrote"):
        run(f"--keep={run.config}")
    assert (tmp_path / "kept.json").read_bytes() == kept


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not a model's config"),
        ("[]", "is not a model's config"),
        ("{}", "lacks 'model_type'"),
        (json.dumps(model_config(SHAPES["fp8"], [0])), "is not of GLM-5.2 in NVFP4"),
    ],
    ids=["cut off", "a list", "empty", "fp8"],
)
def test_a_config_with_no_known_floor_is_named(run, text, message):
    run.config.write_text(text)
    with pytest.raises(SystemExit, match=message):
        run()
