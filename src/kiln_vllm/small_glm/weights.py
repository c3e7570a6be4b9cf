"""Random weights with a trained model's hard values, shaped so that a test can learn from the logits.

- The router's bias is 7 to 35, and nearly equal within a layer. Its logits are negative, and for one token in
  ten they lie under -12. Choices are close, and the busiest expert gets about seven times the mean load.
- Scales have heavy tails, a few hidden channels are outliers, and [gMASK] has one massive activation.
  That token is an attention sink in every other head, and the indexers always choose it.
- Every branch adds a visible part to the residual, but the embedding stays the largest. The MTP layer starts
  from the same embedding, so some drafts are accepted and some are not.
- One hidden channel is constant and serves as a bias. Left alone, the model writes words and never stops;
  under a grammar, it takes a tag as soon as it may.
"""

from collections.abc import Iterator

import torch
from tokenizers import Tokenizer

from kiln_vllm.small_glm.design import INDEX_DIM, INDEX_HEADS, NOPE, ROPE, VALUE, Design
from kiln_vllm.small_glm.matrices import noise, random_matrix, store
from kiln_vllm.small_glm.tokenizer import BYTES, CONTROL_TOKENS, SINK_TOKEN, STOP_TOKENS, TAGS, WHOLE_WORDS

LOGIT_SPREAD = 4
ROUTER_BIASES = (34.5, 12.0, 7.0, 21.0)

# Hidden channels with a meaning. Those after them, up to _PLAIN, are the outliers.
_CONSTANT, _QUIET, _SINK, _PLAIN = 0, 1, 2, 7
_MARK = 8  # in the constant channel, and in _QUIET for a token whose router logits are all very negative

Named = Iterator[tuple[str, torch.Tensor]]


def tensors(design: Design, tokenizer: Tokenizer) -> Named:
    """The whole checkpoint, on torch's default device."""
    embeddings = _embedding(design, tokenizer)
    yield "model.embed_tokens.weight", embeddings
    yield "model.norm.weight", _norm(design.hidden)
    yield "lm_head.weight", _head(design, tokenizer, embeddings)
    for layer in range(design.layers + 1):
        yield from _under(f"model.layers.{layer}", _layer(design, layer))


def _under(prefix: str, named: Named) -> Named:
    return ((f"{prefix}.{name}", tensor) for name, tensor in named)


def _matrix(name: str, storage: str, rows: int, columns: int, gain: float = 1.0) -> Named:
    return _under(name, iter(random_matrix(storage, rows, columns, gain).items()))


def _stored(name: str, storage: str, values: torch.Tensor) -> Named:
    return _under(name, iter(store(storage, values).items()))


def _norm(size: int) -> torch.Tensor:
    weight = (0.2 * torch.randn(size)).exp()
    weight[:_PLAIN] = 1
    return weight.bfloat16()


def _branch_gain(design: Design) -> float:
    """However deep the model, its branches together add about half as much variance as the embedding has."""
    return float((0.7 / design.layers) ** 0.5)


def _embedding(design: Design, tokenizer: Tokenizer) -> torch.Tensor:
    table = torch.randn(design.vocabulary, design.hidden)
    table[:, :_PLAIN] *= 0.15 * design.hidden**0.5
    table[:, _CONSTANT] = _MARK
    table[:, _QUIET] = _MARK * (torch.rand(design.vocabulary) < 0.1)
    table[:, _SINK] = 0
    table[tokenizer.token_to_id(SINK_TOKEN), _SINK] = 10 * design.hidden**0.5
    return table.bfloat16()


def _head(design: Design, tokenizer: Tokenizer, embeddings: torch.Tensor) -> torch.Tensor:
    weight = noise(design.vocabulary, design.hidden, LOGIT_SPREAD)
    for token in CONTROL_TOKENS + TAGS:
        weight[tokenizer.token_to_id(token)] = 0
    # End the turn after a tool call, where a grammar would allow any text.
    weight[tokenizer.token_to_id(STOP_TOKENS[0])] = 0.012 * embeddings[tokenizer.token_to_id("</tool_call>")]
    weight[:, :_PLAIN] = 0
    # Lone bytes come last, or the model would pad with blanks and spell tags out letter by letter.
    weight[: len(BYTES), _CONSTANT] = -4
    if design.whole_words:
        weight[:, _CONSTANT] = -4
        weight[[tokenizer.token_to_id(word) for word in WHOLE_WORDS], _CONSTANT] = 0
    return weight.bfloat16()


def _layer(design: Design, layer: int) -> Named:
    if layer == design.layers:
        for name in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{name}.weight", _norm(design.hidden)
        halves = [torch.eye(design.hidden), noise(design.hidden, design.hidden, 0.1)]
        yield "eh_proj.weight", torch.cat(halves, dim=1).bfloat16()
    yield "input_layernorm.weight", _norm(design.hidden)
    yield "post_attention_layernorm.weight", _norm(design.hidden)
    yield from _under("self_attn", _attention(design, layer))
    if layer < design.dense_layers:
        yield from _under("mlp", _mlp(design, design.storage(layer, "dense"), design.dense_width))
    else:
        yield from _under("mlp", _moe(design, layer))


def _attention(design: Design, layer: int) -> Named:
    storage, hidden, heads = design.storage(layer, "attention"), design.hidden, design.heads
    # Sharp enough that attention does not average a long context away.
    queries = noise(heads * (NOPE + ROPE), design.q_rank, gain=2.5)
    latents, keys = noise(design.q_rank, hidden), noise(design.kv_rank + ROPE, hidden)
    # The sink's key and a constant part of the queries meet in the last channel, which RoPE hardly turns.
    latents[0, _CONSTANT] = 1
    queries[NOPE + ROPE - 1 :: 2 * (NOPE + ROPE), 0] = 3
    keys[-1, _SINK] = 8 / hidden**0.5
    yield from _stored("q_a_proj", storage, latents)
    yield "q_a_layernorm.weight", _norm(design.q_rank)
    yield from _stored("q_b_proj", storage, queries)
    yield from _stored("kv_a_proj_with_mqa", storage, keys)
    yield "kv_a_layernorm.weight", _norm(design.kv_rank)
    yield from _matrix("kv_b_proj", storage, heads * (NOPE + VALUE), design.kv_rank)
    yield from _matrix("o_proj", storage, hidden, heads * VALUE, _branch_gain(design))
    if design.quantization != "fp8" and layer < design.layers:
        # For an FP8 cache. They are far from 1, so that using them on a BF16 cache would show.
        yield "k_proj.k_scale", torch.full((), 0.05)
        yield "v_proj.v_scale", torch.full((), 0.05)
    if design.runs_indexer(layer) or design.spare_indexer_weights:
        yield from _under("indexer", _indexer(design, storage))


def _indexer(design: Design, storage: str) -> Named:
    queries, keys = noise(INDEX_HEADS * INDEX_DIM, design.q_rank), noise(INDEX_DIM, design.hidden)
    shares = noise(INDEX_HEADS, design.hidden)
    # The first head looks for the sink.
    queries[INDEX_DIM - 1, 0] = 2
    keys[-1, _SINK] = 30 / design.hidden**0.5
    shares[0, _CONSTANT] = 0.5
    yield from _stored("wq_b", storage, queries)
    yield from _stored("wk", storage, keys)
    yield "k_norm.weight", _norm(INDEX_DIM)
    yield "k_norm.bias", (0.05 * torch.randn(INDEX_DIM)).bfloat16()
    yield from _stored("weights_proj", "bf16", shares)


def _mlp(design: Design, storage: str, width: int, gain: float = 1.0) -> Named:
    gate, up = (random_matrix(storage, width, design.hidden) for _ in range(2))
    if storage == "nvfp4":
        up["weight_scale_2"] = gate["weight_scale_2"] * (2.5 if design.uneven_scales else 1)
    yield from _under("gate_proj", iter(gate.items()))
    yield from _under("up_proj", iter(up.items()))
    uneven = storage == "nvfp4" and design.uneven_scales
    gain *= _branch_gain(design) / (2.5 if uneven else 1)
    yield from _matrix("down_proj", storage, design.hidden, width, gain)


def _moe(design: Design, layer: int) -> Named:
    router = noise(design.experts, design.hidden, gain=2)
    router[:, :_PLAIN] = 0
    # Each expert's mean logit, which skews their load.
    router[:, _CONSTANT] = (torch.empty(design.experts).exponential_(2.5) - 8.5) / _MARK
    router[:, _QUIET] = -16 / _MARK
    yield "gate.weight", router.bfloat16()
    bias = ROUTER_BIASES[(layer - design.dense_layers) % len(ROUTER_BIASES)]
    yield "gate.e_score_correction_bias", bias + 2e-5 * torch.randperm(design.experts)
    yield from _under("shared_experts", _mlp(design, design.storage(layer, "shared"), design.expert_width))
    for expert in range(design.experts):
        named = _mlp(design, design.storage(layer, "experts"), design.expert_width, gain=0.5)
        yield from _under(f"experts.{expert}", named)
