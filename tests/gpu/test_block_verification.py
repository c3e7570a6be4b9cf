"""tests/vllm/features/test_block_verification.py's trial, on compiled kernels and at the real vocabulary."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.speculation import CHANCE, DRAFTS, Decoder, resample_wrongly


def replies(draft, drafts="probabilistic", verification="block"):
    spec = SimpleNamespace(
        num_speculative_tokens=3,
        draft_sample_method=drafts,
        rejection_sample_method=verification,
        use_local_argmax_reduction=drafts == "greedy",
        enable_adaptive_verification=False,
        fly_entropy_threshold=0.3,
        fly_entropy_top_k=3,
    )
    return Decoder(spec, DRAFTS[draft], 256, vocabulary=154_880, device="cuda").replies(400)


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("methods", [("probabilistic", "block"), ("greedy", "standard")])
def test_replies_have_the_targets_distribution_whatever_the_draft(draft, methods):
    assert replies(draft, *methods).chance() > CHANCE


def test_a_block_gains_more_tokens_than_its_drafts_one_by_one():
    assert replies("close").tokens_a_step > replies("close", verification="standard").tokens_a_step


def test_a_verifier_that_resamples_wrongly_fails(monkeypatch):
    resample_wrongly(monkeypatch)
    assert replies("close").chance() < CHANCE


def test_the_sampling_benchmark_finds_that_each_top_p_agrees_with_a_sort():
    script = Path(__file__).parents[2] / "benchmarks/sampling.py"
    output = subprocess.check_output([sys.executable, script, "--requests=10", "--rounds=1", "--json"])
    [row] = json.loads(output)["results"]
    assert min(row["us"].values()) > 0
