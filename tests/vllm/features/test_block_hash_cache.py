"""Each prompt gets the hashes that vLLM makes for it, and only its new blocks are hashed."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kiln_vllm.features.block_hash_cache.hasher import get_request_block_hasher
from tests.vllm.support import stamping_engine


def request(tokens, hasher, **options):
    return Request("", tokens, SamplingParams(max_tokens=99), None, block_hasher=hasher, **options)


# With blocks of 2 a run has 32 tokens. A change lies near a run's end, where the draft's tokens count too.
places = st.builds(lambda run, off: 32 * run + off, st.integers(0, 4), st.integers(-3, 3))
options = st.fixed_dictionaries(
    {
        "cache_salt": st.sampled_from([None, "one", "two"]),
        "lora_request": st.sampled_from([None, None, None, LoRARequest("a", 1, "/a")]),
    }
)


@given(
    lookahead=st.integers(0, 3), prompts=st.lists(st.tuples(places, places, options), min_size=4, max_size=12)
)
def test_the_hashes_are_vllms_own(lookahead, prompts):
    kv_cache_utils.init_none_hash(sha256)
    hashers = [
        make(2, sha256, lookahead)
        for make in (get_request_block_hasher, kv_cache_utils.get_request_block_hasher)
    ]
    for length, changed, more in prompts:
        ours, theirs = (
            request([int(at == changed) for at in range(max(length, 1))], each, **more) for each in hashers
        )
        assert ours.block_hashes == theirs.block_hashes
        for each in (ours, theirs):
            each.append_output_token_ids([0] * 40)
        assert ours.block_hashes == theirs.block_hashes


@pytest.mark.patch("block-hasher")
def test_the_engine_hashes_only_what_is_new_to_the_salt(tmp_path):
    engine, _ = stamping_engine.start(stamping_engine.describe(tmp_path, layers=1), "control", blocks=4000)

    def hashed(length, salt):
        with mock.patch.object(
            kv_cache_utils, "hash_block_tokens", wraps=kv_cache_utils.hash_block_tokens
        ) as spy:
            request(list(range(length)), engine.request_block_hasher, cache_salt=salt)
        return spy.call_count

    assert hashed(64 * 160 + 9, "one") == 160
    assert hashed(64 * 170 + 9, "one") == 10
    assert hashed(64 * 170 + 9, "two") == 170
