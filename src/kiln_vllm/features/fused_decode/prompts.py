"""A prompt's queries. vLLM's kernel starts up to 96 blocks for each token, and most of them do nothing."""

from typing import Any

import torch

from kiln_kernels import fused

NAME = "prompts' queries"


def objection(layer: Any) -> str | None:
    if (layer.qk_nope_head_dim, layer.qk_rope_head_dim) != (fused.NOPE, fused.ROPE):
        return "their sizes are not GLM-5.2's"
    if layer._fp8_query or layer.rotary_emb.cos_sin_cache.dtype != torch.bfloat16:
        return "they or RoPE's table are not bfloat16"
    if (indexer := layer.indexer) is not None and not (
        (indexer.n_head, indexer.head_dim) == (fused.INDEX_HEADS, fused.INDEX_DIM)
        and layer._index_rope_interleave
    ):
        return "the indexer is not GLM-5.2's"
    return None


def turn(
    layer: Any,
    positions: torch.Tensor,
    heads: torch.Tensor,
    index_heads: torch.Tensor | None,
    index_weights: torch.Tensor | None,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor] | None:
    """What vLLM's `fused_q` returns, or None for a step that it must take."""
    if not layer.turns_prompts or torch.compiler.is_compiling():
        return None
    if not fused.MAX_TOKENS < len(heads) == len(positions) <= fused.MAX_PROMPT_TOKENS:
        return None
    index = None
    if index_weights is not None:
        scale = layer.indexer.softmax_scale * layer.indexer.n_head**-0.5
        index = fused.IndexQueries(index_weights, layer.indexer_rope_emb.cos_sin_cache, scale)
    return fused.prompt_queries(heads, positions, layer.rotary_emb.cos_sin_cache, index_heads, index)
