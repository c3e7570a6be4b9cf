"""Random weights, shaped so that a test can learn something from the logits.

Plain noise would hide a faulty kernel or accuse a sound one, so three things are arranged:

- Every branch adds a visible part to the residual, but the embedding stays the largest. The MTP layer starts
  from the same embedding, so some drafts are accepted and some are not.
- A token's embedding names its experts, by a wide margin. Routing is uniform over tokens, and a rounding
  error cannot swap an expert and so grow into a large difference.
- One hidden channel is constant and serves as the LM head's bias. Left alone, the model writes words and
  never stops; under a grammar, it takes a tag as soon as it may.
"""

from collections.abc import Iterator

import torch
from tokenizers import Tokenizer

from kiln_vllm.small_glm.design import INDEX_DIM, INDEX_HEADS, NOPE, ROPE, TOP_K, VALUE, Design
from kiln_vllm.small_glm.matrices import random_matrix
from kiln_vllm.small_glm.tokenizer import BYTES, CONTROL_TOKENS, STOP_TOKENS, TAGS

LOGIT_SPREAD = 4

Named = Iterator[tuple[str, torch.Tensor]]


def tensors(design: Design, tokenizer: Tokenizer) -> Named:
    """The whole checkpoint, on torch's default device."""
    embeddings = _embedding(design)
    yield "model.embed_tokens.weight", embeddings
    yield "model.norm.weight", _norm(design.hidden)
    yield "lm_head.weight", _head(design, tokenizer, embeddings)
    for layer in range(design.layers + 1):
        yield from _under(f"model.layers.{layer}", _layer(design, layer))


def _under(prefix: str, named: Named) -> Named:
    return ((f"{prefix}.{name}", tensor) for name, tensor in named)


def _matrix(name: str, storage: str, rows: int, columns: int, gain: float = 1.0) -> Named:
    return _under(name, iter(random_matrix(storage, rows, columns, gain).items()))


def _plain(rows: int, columns: int, gain: float) -> torch.Tensor:
    return random_matrix("bf16", rows, columns, gain)["weight"]


def _norm(size: int) -> torch.Tensor:
    return torch.empty(size).uniform_(0.9, 1.1).bfloat16()


def _branch_gain(design: Design) -> float:
    """However deep the model, its branches together add about half as much variance as the embedding has."""
    return float((0.7 / design.layers) ** 0.5)


def _embedding(design: Design) -> torch.Tensor:
    """The first channels name a token's experts, and the next is the constant."""
    table = torch.randn(design.vocabulary, design.hidden)
    chosen = torch.rand(design.vocabulary, design.experts).topk(TOP_K).indices
    table[:, : design.experts] = torch.zeros(design.vocabulary, design.experts).scatter(1, chosen, 6.0)
    table[:, design.experts] = 8
    return table.bfloat16()


def _head(design: Design, tokenizer: Tokenizer, embeddings: torch.Tensor) -> torch.Tensor:
    weight = _plain(design.vocabulary, design.hidden, LOGIT_SPREAD)
    weight[:, design.experts] = 0
    for token in CONTROL_TOKENS + TAGS:
        weight[tokenizer.token_to_id(token)] = 0
    # End the turn after a tool call, where a grammar would allow any text.
    weight[tokenizer.token_to_id(STOP_TOKENS[0])] = 0.012 * embeddings[tokenizer.token_to_id("</tool_call>")]
    # Lone bytes come last, or the model would pad with blanks and spell tags out letter by letter.
    weight[: len(BYTES), design.experts] = -4
    return weight


def _layer(design: Design, layer: int) -> Named:
    if layer == design.layers:
        for name in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{name}.weight", _norm(design.hidden)
        halves = [torch.eye(design.hidden).bfloat16(), _plain(design.hidden, design.hidden, 0.1)]
        yield "eh_proj.weight", torch.cat(halves, dim=1)
    yield "input_layernorm.weight", _norm(design.hidden)
    yield "post_attention_layernorm.weight", _norm(design.hidden)
    yield from _under("self_attn", _attention(design, layer))
    if layer < design.dense_layers:
        yield from _under("mlp", _mlp(design, design.storage(layer, "dense"), design.dense_width))
    else:
        yield from _under("mlp", _moe(design, layer))


def _attention(design: Design, layer: int) -> Named:
    storage, hidden, heads = design.storage(layer, "attention"), design.hidden, design.heads
    yield from _matrix("q_a_proj", storage, design.q_rank, hidden)
    yield "q_a_layernorm.weight", _norm(design.q_rank)
    # Sharp enough that attention does not average a long context away.
    yield from _matrix("q_b_proj", storage, heads * (NOPE + ROPE), design.q_rank, gain=2.5)
    yield from _matrix("kv_a_proj_with_mqa", storage, design.kv_rank + ROPE, hidden)
    yield "kv_a_layernorm.weight", _norm(design.kv_rank)
    yield from _matrix("kv_b_proj", storage, heads * (NOPE + VALUE), design.kv_rank)
    yield from _matrix("o_proj", storage, hidden, heads * VALUE, _branch_gain(design))
    if design.quantization != "fp8" and layer < design.layers:
        # For an FP8 cache. They are far from 1, so that using them on a BF16 cache would show.
        yield "k_proj.k_scale", torch.full((), 0.05)
        yield "v_proj.v_scale", torch.full((), 0.05)
    if design.runs_indexer(layer) or design.spare_indexer_weights:
        yield from _matrix("indexer.wq_b", storage, INDEX_HEADS * INDEX_DIM, design.q_rank)
        yield from _matrix("indexer.wk", storage, INDEX_DIM, hidden)
        yield "indexer.k_norm.weight", _norm(INDEX_DIM)
        yield "indexer.k_norm.bias", _norm(INDEX_DIM) - 1
        yield from _matrix("indexer.weights_proj", "bf16", INDEX_HEADS, hidden)


def _mlp(design: Design, storage: str, width: int) -> Named:
    gate, up = (random_matrix(storage, width, design.hidden) for _ in range(2))
    if storage == "nvfp4":
        up["weight_scale_2"] = gate["weight_scale_2"] * (2.5 if design.uneven_scales else 1)
    yield from _under("gate_proj", iter(gate.items()))
    yield from _under("up_proj", iter(up.items()))
    uneven = storage == "nvfp4" and design.uneven_scales
    gain = _branch_gain(design) / (2.5 if uneven else 1)
    yield from _matrix("down_proj", storage, design.hidden, width, gain)


def _moe(design: Design, layer: int) -> Named:
    router = _plain(design.experts, design.hidden, gain=0.1)
    router[:, : design.experts] += 0.5 * torch.eye(design.experts)[torch.randperm(design.experts)]
    yield "gate.weight", router
    yield "gate.e_score_correction_bias", 0.01 * torch.randn(design.experts)
    yield from _under("shared_experts", _mlp(design, design.storage(layer, "shared"), design.expert_width))
    for expert in range(design.experts):
        named = _mlp(design, design.storage(layer, "experts"), design.expert_width)
        yield from _under(f"experts.{expert}", named)
