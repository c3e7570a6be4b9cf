"""vLLM's DeepseekV32Attention, in four launches up to the indexer and attention itself."""

from typing import Any

import torch

from kiln_kernels import fused
from kiln_kernels.fused import products
from kiln_vllm.features.fused_decode import prompts
from kiln_vllm.features.fused_decode.parts import is_small_step, leave_to_vllm, on_decode_gemm
from kiln_vllm.upstream import DeepseekV32Attention, get_attention_context, get_forward_context

NAME = "steps before attention"
_QUERY_COLUMNS = fused.HEADS * (fused.NOPE + fused.ROPE)


def objection(layer: Any) -> str | None:
    sizes = (layer.q_lora_rank, layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim)
    if sizes != (fused.QUERY_RANK, fused.LATENT, fused.NOPE, fused.ROPE):
        return "its sizes are not GLM-5.2's"
    if layer.num_query_heads != fused.HEADS:
        return f"a rank has {layer.num_query_heads} heads, not {fused.HEADS}"
    if (
        layer.kv_cache_dtype not in ("auto", "bfloat16")
        or layer.rotary_emb.cos_sin_cache.dtype != torch.bfloat16
    ):
        return "the KV cache or RoPE's table is not bfloat16"
    linears = [layer.fused_qkv_a_proj, layer.q_b_proj]
    if (indexer := layer.indexer) is not None:
        wanted = (fused.INDEX_HEADS, fused.INDEX_DIM, fused.SELECTED)
        if (
            indexer.n_head,
            indexer.head_dim,
            indexer.topk_tokens,
        ) != wanted or not layer._index_rope_interleave:
            return "the indexer is not GLM-5.2's"
        linears += [indexer.wk_weights_proj, indexer.wq_b]
    return None if on_decode_gemm(*linears) else "its projections do not run on the decode GEMM"


class Attention(DeepseekV32Attention):
    is_fused = turns_prompts = False
    turn_prompt = prompts.turn

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        result = _fused(self, positions, hidden_states) if self.is_fused else None
        return super().forward(positions, hidden_states) if result is None else result


def _fused(layer: Attention, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor | None:
    """None for a step that vLLM's own code must take."""
    if not is_small_step(hidden_states) or len(positions) != len(hidden_states):
        return None
    context = get_forward_context()
    metadata, _, _, slots = get_attention_context(layer.layer_name)
    if metadata is None or slots is None:  # memory is being measured, and there is no cache yet
        return None
    if not layer._should_prepare_mqa_query(metadata, context.cudagraph_runtime_mode):
        return None
    if layer.hisparse_cache is not None or layer.kv_cache.shape[1:] != (
        fused.PAGE,
        fused.LATENT + fused.ROPE,
    ):
        leave_to_vllm(NAME, f"the KV cache is not in pages of {fused.PAGE} tokens on the GPU")
        return None
    layer.impl.prepare_for_batch(metadata)

    tokens, turns = len(positions), layer.rotary_emb.cos_sin_cache
    indexer = None if layer.skip_topk else layer.indexer
    index_keys = index_queries = None
    if indexer is None:
        projected = layer.fused_qkv_a_proj(hidden_states)[0]
    else:
        weights = layer.fused_qkv_a_proj.weight, indexer.wk_weights_proj.weight
        projected = products.stacked(products.LATENTS_AND_INDEX_KEY, hidden_states, *weights)
        norm, index_turns = indexer.k_norm, layer.indexer_rope_emb.cos_sin_cache
        index_slots = context.slot_mapping.get(indexer.k_cache.prefix, slots)[:tokens]
        index_keys = fused.IndexKeys(
            norm.weight,
            norm.bias,
            norm.eps,
            index_turns,
            index_slots,
            indexer.k_cache.kv_cache,
            layer.topk_indices_buffer[:tokens],
        )
        scale = indexer.softmax_scale * indexer.n_head**-0.5
        index_queries = fused.IndexQueries(projected[:, -fused.INDEX_HEADS :], index_turns, scale)

    norms = layer.q_a_layernorm.weight, layer.kv_a_layernorm.weight, layer.q_a_layernorm.variance_epsilon
    latent, keys = fused.latents(
        projected, positions, *norms, turns, slots[:tokens], layer.kv_cache, index_keys
    )
    if indexer is None:
        wide = products.single(products.QUERIES, latent, layer.q_b_proj.weight)
    else:
        weights = layer.q_b_proj.weight, indexer.wq_b.weight
        wide = products.stacked(products.QUERIES_AND_INDEX_QUERIES, latent, *weights)
    queries = fused.queries(wide, positions, layer.W_UK_T, turns, index_queries)

    heads = wide[:, :_QUERY_COLUMNS].unflatten(1, (fused.HEADS, -1))
    output = hidden_states.new_empty((tokens, fused.HEADS * layer.v_head_dim))
    layer._sparse_indexer_and_attn(
        positions,
        latent,
        *heads.split([fused.NOPE, fused.ROPE], dim=-1),
        queries.index_queries,
        None,
        queries.index_weights,
        *keys.split([fused.LATENT, fused.ROPE], dim=-1),
        queries.absorbed,
        queries.turned,
        output,
        layer.layer_name,
    )
    result: torch.Tensor = layer.o_proj(output)[0]
    return result
