"""The router's weights against float64, with GLM-5.2's large bias and negative logits."""

import itertools
import json
import subprocess
import sys

import pytest
import torch

from kiln_vllm.features.exact_router.router import Router
from kiln_vllm.upstream import GroupedTopKRouter, VllmConfig, set_forward_context
from tests.gpu.support.gpu_server import ROOT

TOKENS = (1, 2, 4, 40, 64, 65, 1008, 1024, 1025, 4096, 8384)
BIASES, MEANS = (0, 7, 12, 34.5, 35), (-2, -8, -14, -16, -20)


def routers(experts, bias):
    biases = bias * (1 + 1e-4 * torch.randn(experts, device="cuda"))
    settings = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5, "e_score_correction_bias": biases}
    theirs = GroupedTopKRouter(8, experts, 1, 1, **settings)
    return Router(theirs), theirs


def route(router, tokens, mean):
    """The worst relative error of a weight, and how far a chosen expert's score lies under the eighth."""
    logits = mean + torch.randn(tokens, router.global_num_experts, device="cuda")
    weights, chosen = router.select_experts(hidden_states=logits, router_logits=logits)
    assert chosen.sort().values.diff().min() > 0
    scores = logits.double().sigmoid()
    exact = 2.5 * torch.nn.functional.normalize(scores.gather(1, chosen.long()), p=1, eps=0)
    biased = scores + router.e_score_correction_bias
    missed = 1 - biased.gather(1, chosen.long()).amin(1) / biased.topk(8).values[:, -1]
    return (weights / exact - 1).abs().max().item(), missed.max().item()


@pytest.mark.parametrize("experts", [168, 256])
def test_weights_and_choices_are_those_of_float64(experts, record_property):
    torch.manual_seed(0)
    cases = itertools.product(BIASES, TOKENS, MEANS)
    found = torch.tensor([route(routers(experts, bias)[0], tokens, mean) for bias, tokens, mean in cases])
    weight, choice = found.amax(0).tolist()
    record_property("worst", (weight, choice))
    assert weight < 4e-6  # so within 1e-5 of a weight, which is at most 2.5
    assert choice < 4e-6


def test_vllms_own_router_is_still_wrong():
    """Once it is not, the feature can go."""
    with torch.compiler.set_stance("force_eager"):
        assert route(routers(168, 34.5)[1], 4096, -14)[0] > 0.1


def test_padding_goes_to_no_expert():
    logits = torch.randn(8, 168, device="cuda")
    logits[5:] = torch.nan
    with set_forward_context(None, VllmConfig(), is_padding=logits[:, 0].isnan()):
        weights, chosen = routers(168, 12)[0].select_experts(hidden_states=logits, router_logits=logits)
    assert (chosen[5:] == -1).all() and (chosen[:5] >= 0).all() and weights.isfinite().all()


def test_the_benchmark_times_both():
    rows = json.loads(subprocess.check_output([sys.executable, f"{ROOT}/benchmarks/router.py", "--json"]))
    assert min(min(row["exact_us"], row["vllm_us"]) for row in rows["results"]) > 0
