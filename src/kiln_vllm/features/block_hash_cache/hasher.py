"""Every hash is one that vLLM's own hasher has made.

A block's hash depends on the hash before it, its tokens, the draft's few tokens after it, and the salt. A
run of blocks is looked up by all of those.
"""

from collections.abc import Callable
from typing import Any

from kiln_vllm import upstream
from kiln_vllm.plugin.salted_cache import SaltedCache

# About 13 million tokens.
_MIB = 64
_BLOCKS = 16


def get_request_block_hasher(block_size: int, function: Any, lookahead: int) -> Callable[[Any], list[bytes]]:
    hash_the_rest = upstream.get_request_block_hasher(block_size, function, lookahead)
    runs = SaltedCache[bytes](_MIB)

    def key(request: Any, hashes: list[bytes], block: int) -> bytes:
        start = block * block_size
        tokens = upstream.token_slice(request._all_token_ids, start, start + _BLOCKS * block_size + lookahead)
        return (hashes[block - 1] if block else b"") + tokens.tobytes()

    def hash_blocks(request: Any) -> list[bytes]:
        hashes = request.block_hashes
        if hashes or request.mm_features or request.lora_request or request.prompt_embeds is not None:
            return hash_the_rest(request)
        last = (request.num_tokens - lookahead) // block_size - _BLOCKS
        while len(hashes) <= last and (
            run := runs.get(request.cache_salt, key(request, hashes, len(hashes)))
        ):
            size = len(run) // _BLOCKS
            hashes += (run[at : at + size] for at in range(0, len(run), size))
        # vLLM's hasher goes on from the hashes that the request has. The request adds what is returned.
        known, whole = len(hashes), hashes + hash_the_rest(request)
        hashes.clear()
        for block in range(known, last + 1, _BLOCKS):
            runs.put(request.cache_salt, key(request, whole, block), b"".join(whole[block : block + _BLOCKS]))
        return whole

    return hash_blocks
