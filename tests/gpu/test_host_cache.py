"""The host-cache arm's flag, with a cache that holds three prompts of eight, on one rank and on four."""

import pytest

from kiln.formats import server_log
from kiln_vllm.selftest import answers, numbers
from tests.gpu.support.gpu_server import next_token, serve, small_glm

# Longer than the indexer's choice, so that its keys matter. A token takes 4,872 bytes.
PROMPT = 6000
# From 2 GiB vLLM maps the host's copy in another way, as it does the arm's 128.
ARGS = ["--max-model-len=8192", "--kv-cache-memory-bytes=100000000", "--kv-offloading-size=3"]


@pytest.mark.parametrize("ranks", [1, 4])
def test_evicted_prompts_come_back_from_the_host_and_give_the_same_logits(tmp_path, ranks):
    prompts = numbers.prompts([PROMPT] * 8, seed=0)
    with serve(small_glm(ranks), tmp_path / "server.log", ARGS, ranks=ranks) as server:
        computed, loaded = ([next_token(server, prompt, "same")[0] for prompt in prompts] for _ in range(2))
        assert server.counter("external_prefix_cache_hits") > 0.9 * PROMPT * len(prompts)
        assert answers.check_drafts(server).status == "ok"
        assert server_log.faults(server.log()) == []
    pairs = zip(computed, loaded, strict=True)
    errors = [one[token] - other[token] for one, other in pairs for token in one.keys() & other.keys()]
    assert len(errors) > 10 * len(prompts) and numbers.rms(errors) < answers.BF16_ERROR
