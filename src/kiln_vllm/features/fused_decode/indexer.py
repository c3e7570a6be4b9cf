"""vLLM's indexer, for the tokens of a step that are being decoded and for its prompts."""

from typing import Any

import torch

from kiln_kernels import fused
from kiln_vllm.features.fused_decode.parts import leave_to_vllm
from kiln_vllm.upstream import DeepseekV32Indexer

NAME = "indexer"

# The key caches of the layers that are served, by vLLM's names for them.
served: set[str] = set()


def objection(indexer: DeepseekV32Indexer) -> str | None:
    wanted = (fused.INDEX_HEADS, fused.INDEX_DIM, fused.SELECTED)
    if (indexer.n_head, indexer.head_dim, indexer.topk_tokens) != wanted:
        return "its sizes are not GLM-5.2's"
    if indexer.max_model_len > fused.LONGEST:
        return f"a context may be longer than {fused.LONGEST} tokens"
    if indexer.indexer_op.topk_backend != "auto" or indexer.indexer_op.logits_dtype != torch.float32:
        return "a top-k backend or a type of logits was asked for"
    return None


def select(
    name: str,
    queries: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    decode: Any,
    longest: int,
    out: torch.Tensor,
) -> bool:
    """Whether it has written the selection. `queries` is [requests, tokens of each, heads, 128]."""
    requests, span = queries.shape[:2]
    tokens = requests * span
    if name not in served or tokens > fused.MAX_TOKENS or span not in fused.SPANS:
        return False
    if cache.shape[1:] != (fused.PAGE, 1, fused.INDEX_DIM + 4):
        leave_to_vllm(NAME, f"its keys are not FP8 in pages of {fused.PAGE}")
        return False
    lengths = decode.seq_lens[:requests]
    if lengths.shape != (requests, span) or decode.indices is not None:
        return False
    operands = (queries.flatten(0, 1), weights[:tokens], cache.squeeze(2), decode.block_table[:requests])
    fused.index_top(fused.index_logits(*operands, lengths, longest), lengths.view(-1), out[:tokens])
    return True


def select_for_prompts(
    name: str,
    queries: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
    chunk: Any,
    rows: int,
    out: torch.Tensor,
) -> bool:
    """Whether it has written the selection. vLLM has gathered the keys, and has room for `rows` of logits."""
    if name not in served or queries.dtype != torch.float8_e4m3fn or not chunk.local_total_seq_lens:
        return False
    starts, scales = chunk.cu_seqlen_ks, scales.view(torch.float32).squeeze(1)
    lengths, rows = chunk.cu_seqlen_ke - starts, min(rows, fused.MAX_PROMPT_TOKENS)
    for first in range(0, len(queries), rows):
        part = slice(first, min(first + rows, len(queries)))
        operands = (queries[part], weights[part], keys, scales, starts[part], lengths[part])
        fused.index_top(fused.prompt_logits(*operands, chunk.max_seqlen_k), lengths[part], out[part])
    return True
