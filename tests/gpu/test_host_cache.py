"""The host cache and the history store, where the GPU holds three prompts of eight, on one rank and four."""

import shutil
import uuid
from contextlib import contextmanager

import pytest

from kiln.formats import server_log
from kiln_vllm.histories import settings
from kiln_vllm.selftest import answers, numbers
from tests.gpu.support.gpu_server import distance, next_token, serve, small_glm

# Longer than the indexer's choice, so that its keys matter. A token takes 4,872 bytes.
PROMPT = 6000
PROMPTS = numbers.prompts([PROMPT] * 8, seed=0)
# From 2 GiB vLLM spreads the host's copy over several files, as it does a real one.
ARGS = ["--max-model-len=8192", "--kv-cache-memory-bytes=100000000", "--kv-offloading-size=3"]
ARGS += ["--enable-prompt-tokens-details"]


def ask(server, salt):
    """Each prompt's likeliest next tokens, and the share of all their tokens that was cached."""
    likeliest, cached = zip(*(next_token(server, prompt, salt) for prompt in PROMPTS), strict=True)
    return likeliest, sum(cached) / (PROMPT * len(PROMPTS))


def agree(ours, theirs):
    pairs = list(zip(ours, theirs, strict=True))
    assert sum(len(one.keys() & other.keys()) for one, other in pairs) > 10 * len(pairs)
    return numbers.rms([distance(one, other) for one, other in pairs]) < answers.BF16_ERROR


@pytest.mark.parametrize("ranks", [1, 4])
def test_evicted_prompts_come_back_from_the_host_and_give_the_same_logits(tmp_path, ranks):
    with serve(small_glm(ranks), tmp_path / "server.log", ARGS, ranks=ranks) as server:
        computed, _ = ask(server, "same")
        assert server.counter("external_prefix_cache_hits") == 0
        loaded, _ = ask(server, "same")
        assert server.counter("external_prefix_cache_hits") > 0.9 * PROMPT * len(PROMPTS)
        stayed = [[next_token(server, prompt, "stays")[0] for _ in range(2)][1] for prompt in PROMPTS]
        assert answers.check_drafts(server).status == "ok"
        assert server_log.faults(server.log()) == []
        assert "name: HostCache" in server.log() and "stays pageable" not in server.log()
    assert agree(loaded, computed) and agree(loaded, stayed)


@pytest.mark.parametrize("ranks", [1, 4])
def test_after_a_rollback_the_logits_are_those_of_a_cold_start(tmp_path, ranks):
    salt = uuid.uuid4().hex  # the store outlives this test

    @contextmanager
    def release(model, **env):
        with serve(model, tmp_path / "server.log", ARGS, {settings.SWITCH: "1", **env}, ranks) as server:
            yield server
            server.process.terminate()
            assert server.process.wait() == 0

    good, before = small_glm(ranks), set(settings.ROOT.glob("*/*"))
    with release(good) as server:
        cold, share = ask(server, salt)
    assert share == 0
    written = sorted(set(settings.ROOT.glob("*/*")) - before, key=lambda path: path.stat().st_mtime_ns)

    # The bad releases have other weights, and another kernel. Only the engine, and no rank, tells them apart.
    if ranks == 1:
        bad = shutil.copytree(good, tmp_path / "bad")
        with max(bad.glob("*.safetensors"), key=lambda path: path.stat().st_size).open("r+b") as file:
            file.seek(-4096, 2)
            file.write(bytes(4096))
        for model, env in ((bad, {}), (good, {"KILN_FUSED_DECODE": "0"})):
            with release(model, **env) as server:
                assert ask(server, salt)[1] == 0
        shutil.rmtree(bad)

    damaged = written[-PROMPT // 512]  # in the middle of the last prompt
    damaged.write_bytes(b"damage" + damaged.read_bytes()[6:])
    with release(good) as server:
        warm, share = ask(server, salt)
        assert "1 blocks of the history store are computed again" in server.log()
    assert 0.85 < share < 0.95 and agree(warm, cold)
