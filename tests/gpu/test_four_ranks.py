"""The published NVFP4 shape at its real widths on four ranks, against the same model on one.

With fewer than four GPUs the ranks take turns on one, which shows function and says nothing of speed.
"""

import functools
import re
from types import SimpleNamespace

import pytest

from kiln.formats import server_log
from kiln_vllm.selftest import answers, numbers
from kiln_vllm.small_glm.design import SHAPES
from tests.gpu.support.gpu_server import ROOT, errors, serve, small_glm

DESIGN = SHAPES["nvfp4"]
SMALL = ["--max-model-len=8192", "--kv-cache-memory-bytes=300000000"]
PROBE = ["--worker-extension-cls=tests.gpu.support.rank_probe.Probe"]
# Graphs for prompts would round their sizes up, away from the edges between the kernels.
UNPADDED = (
    '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", '
    '"decode_cudagraph_capture_request_sizes": [1, 3, 10, 12]}'
)
SERVERS = {
    "one rank": (1, SMALL, {}),
    "default": (4, SMALL + PROBE, {}),
    # From 1,024 tokens, sequence parallelism would keep the target from ever meeting the ceiling.
    "sharded-sampling": (
        4,
        [*SMALL, *PROBE, UNPADDED, "--enable-batch-sharded-sampling"],
        {"VLLM_RESIDUAL_SP_MIN_TOKENS": "0"},
    ),
}
# A token is 12 KiB, so the one-shot kernel's 2 MiB are 170 tokens and the ceiling's 14 MiB are 1,194.
BATCHES = {
    "one-shot": [170],
    "two-shot": [171],
    "at the ceiling": [1194],
    "past the ceiling": [1195],
    "past the indexer's choice": [2600],
    "fewer requests than ranks": [20] * 3,
    "ten requests": [20] * 10,
    "eleven requests, padded to twelve": [20] * 11,
    "short and long together": [30, 700, 1300],
    # The last prompt's second chunk shares a step with the others' decoding.
    "ShardQ beside decoding requests": [20, 20, 20, 6000, 6000],
}


def observe(folder, name):
    ranks, args, env = SERVERS[name]
    env = env | {"PYTHONPATH": ROOT}
    with serve(small_glm(4), folder / f"{name.replace(' ', '-')}.log", args, env, ranks) as server:
        samples = {
            case: numbers.sample(server, numbers.prompts(lengths, seed))
            for seed, (case, lengths) in enumerate(BATCHES.items())
        }
        findings = [
            answers.check_drafts(server),
            answers.check_thinking(server, DESIGN),
            answers.check_tool_call(server),
        ]
        return SimpleNamespace(samples=samples, findings=findings, log=server.log())


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return functools.cache(functools.partial(observe, folder))


def paths(observation):
    return {(path, int(tokens)) for path, tokens in re.findall(r"probe: (\S+) (\d+)", observation.log)}


@pytest.mark.parametrize("case", BATCHES)
@pytest.mark.parametrize("arm", ["default", "sharded-sampling"])
def test_four_ranks_give_one_ranks_log_probabilities(observed, arm, case, record_property):
    ours, theirs = observed(arm).samples[case], observed("one rank").samples[case]
    prefill, decode = (errors(ours, theirs, phase) for phase in ("prefill", "decode"))
    record_property("rms", (numbers.rms(prefill), numbers.rms(decode)))
    assert numbers.rms(prefill) < answers.BF16_ERROR
    # A lone request may meet a tie at its first token, and share no later position.
    assert numbers.rms(decode) < answers.BF16_ERROR or (len(ours) == 1 and not decode)


@pytest.mark.parametrize("arm", ["default", "sharded-sampling"])
def test_four_ranks_draft_think_and_call_tools_with_no_fallback(observed, arm):
    assert [finding for finding in observed(arm).findings if finding.status != "ok"] == []
    assert server_log.faults(observed(arm).log) == []


def test_each_all_reduce_takes_its_own_sizes(observed):
    taken = paths(observed("sharded-sampling"))
    assert taken >= {
        ("one-shot", 40),
        ("one-shot", 170),
        ("two-shot", 171),
        ("two-shot", 1194),
        ("unfused", 1195),
    }
    assert [tokens for path, tokens in taken if path == "unfused" and tokens <= 1194] == []


def test_long_prompts_take_sequence_parallelism_and_shardq(observed):
    assert paths(observed("default")) >= {
        ("sequence-parallel", 1194),
        ("sequence-parallel", 2600),
        ("shardq", 0),
        ("shardq-beside-decoding", 0),
    }
