"""The small steps between GLM-5.2's products, and its indexer, at a TP4 rank's shapes.

They take 1 to 64 tokens. `index_top` and those whose names begin with `prompt` take up to 32,768.

Each kernel starts while the one before it still runs, and reads its weights then, so no earlier kernel in
the stream may write them. An operand that a kernel cannot take raises RuntimeError, which names it.
"""

from typing import NamedTuple

import torch

from kiln_kernels import _library

MAX_TOKENS, MAX_PROMPT_TOKENS = 64, 32768
HIDDEN, QUERY_RANK, LATENT, NOPE, ROPE, HEADS = 6144, 2048, 512, 192, 64, 16
INDEX_HEADS, INDEX_DIM, SELECTED, PAGE, LONGEST = 32, 128, 2048, 64, 1 << 20
TOP_K, WIDTH = 8, 512
SPANS = (1, 2, 4)  # tokens of each request, for the indexer


class IndexKeys(NamedTuple):
    weight: torch.Tensor  # of the layer norm, float32
    bias: torch.Tensor
    epsilon: float
    turns: torch.Tensor
    slots: torch.Tensor
    cache: torch.Tensor  # uint8 [pages, 64, 132]
    selection: torch.Tensor  # int32 [tokens, 2048], which is set to -1


class IndexQueries(NamedTuple):
    weights: torch.Tensor  # of the heads, bfloat16 [tokens, 32]
    turns: torch.Tensor
    scale: float


class Queries(NamedTuple):
    absorbed: torch.Tensor  # [tokens, 16, 512]
    turned: torch.Tensor  # [tokens, 16, 64]
    index_queries: torch.Tensor | None  # float8_e4m3fn [tokens, 32, 128]
    index_weights: torch.Tensor | None  # float32 [tokens, 32], times the queries' scales


def add_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    """In place: residual += x, then x = RMSNorm(residual)."""
    _library.load("fused").add_norm.default(x, residual, weight, epsilon)


def latents(
    projected: torch.Tensor,
    positions: torch.Tensor,
    query_weight: torch.Tensor,
    key_weight: torch.Tensor,
    epsilon: float,
    turns: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
    index: IndexKeys | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The normed queries, and the normed and turned keys, which also go to their slots unless those are -1.

    A row of `projected` is a query and a key; with `index`, then the indexer's key and its heads' weights.
    `turns` is RoPE's table, with a position's cosines and then its sines.
    """
    queries = projected.new_empty((len(projected), QUERY_RANK))
    keys = projected.new_empty((len(projected), LATENT + ROPE))
    operands = (projected, positions, query_weight, key_weight, epsilon, turns, slots, cache)
    no_index = (None, None, 0.0, None, None, None, None)
    _library.load("fused").latents.default(queries, keys, *operands, *(index or no_index))
    return queries, keys


def queries(
    projected: torch.Tensor,
    positions: torch.Tensor,
    key_weight: torch.Tensor,
    turns: torch.Tensor,
    index: IndexQueries | None = None,
) -> Queries:
    """Each head's first 192 values times its `key_weight`, and its last 64 turned by RoPE.

    With `index`, the indexer's queries follow the heads in `projected`, and are turned and quantized.
    """
    tokens, new = len(projected), projected.new_empty
    result = Queries(
        new((tokens, HEADS, LATENT)),
        new((tokens, HEADS, ROPE)),
        new((tokens, INDEX_HEADS, INDEX_DIM), dtype=torch.float8_e4m3fn) if index else None,
        new((tokens, INDEX_HEADS), dtype=torch.float32) if index else None,
    )
    _library.load("fused").queries.default(
        *result[:2], projected, positions, key_weight, turns, *result[2:], *(index or (None, None, 0.0))
    )
    return result


def prompt_queries(
    heads: torch.Tensor,
    positions: torch.Tensor,
    turns: torch.Tensor,
    index_heads: torch.Tensor | None = None,
    index: IndexQueries | None = None,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor]:
    """The indexer's queries, its weights and the turned values, as in `Queries`, for any number of heads.

    `heads` is [tokens, heads, 256], and `index_heads` is [tokens, 32, 128].
    """
    tokens, new = len(heads), heads.new_empty
    turned = new((tokens, heads.shape[1], ROPE))
    quantized = new((tokens, INDEX_HEADS, INDEX_DIM), dtype=torch.float8_e4m3fn) if index else None
    weights = new((tokens, INDEX_HEADS), dtype=torch.float32) if index else None
    _library.load("fused").prompt_queries.default(
        turned, heads, positions, turns, quantized, weights, index_heads, *(index or (None, None, 0.0))
    )
    return quantized, weights, turned


def route(
    projected: torch.Tensor, bias: torch.Tensor, scale: float, padding: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's eight experts, their weights, and the shared expert's activations.

    A row of `projected` is the shared expert's gate and up, then the router's logits, in float32.
    """
    tokens, new = len(projected), projected.new_empty
    ids, weights = new((tokens, TOP_K), dtype=torch.int32), new((tokens, TOP_K))
    activations = new((tokens, WIDTH), dtype=torch.bfloat16)
    _library.load("fused").route.default(ids, weights, activations, projected, bias, padding, scale)
    return ids, weights, activations


def index_logits(
    queries: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    longest: int,
) -> torch.Tensor:
    """Each token's score for each key of its request. `lengths` is int32 [requests, tokens of each].

    Nothing is written for a request of up to 2,048 keys, which selects them all.
    """
    logits = weights.new_empty((len(queries), -(-longest // PAGE) * PAGE))
    _library.load("fused").index_logits.default(logits, queries, weights, cache, page_table, lengths)
    return logits


def prompt_logits(
    queries: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    scales: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
    longest: int,
) -> torch.Tensor:
    """Each token's score for the `lengths` keys from its `starts`, which are both int32 [tokens].

    `keys` is FP8 [keys, 128]. The row of a token with up to 2,048 keys may be left unwritten.
    """
    logits = weights.new_empty((len(queries), -(-longest // PAGE) * PAGE))
    _library.load("fused").prompt_logits.default(logits, queries, weights, keys, scales, starts, lengths)
    return logits


def index_top(logits: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
    """Writes where the largest 2,048 of each row's first `lengths` logits are, then -1 if it has fewer."""
    _library.load("fused").index_top.default(out, logits, lengths)
