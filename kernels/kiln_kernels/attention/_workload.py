"""Random batches as vLLM lays them out, with their results in float64 and by FlashAttention."""

from typing import NamedTuple

import torch

from kiln_kernels.attention import LATENT, MAX_SELECTED, ROPE

PAGE_ROWS = 64
REQUEST_TOKENS = 4  # one, and three drafts
ROW_BYTES = 2 * (LATENT + ROPE)
SCALE = 256**-0.5  # GLM-5.2's heads are 192 + 64 wide


class Batch(NamedTuple):
    """The arguments of `sparse_decode`."""

    q_latent: torch.Tensor
    q_rope: torch.Tensor
    cache: torch.Tensor
    indices: torch.Tensor
    counts: torch.Tensor
    scale: float = SCALE

    def present(self) -> torch.Tensor:
        """Which of the indices count."""
        places = torch.arange(self.indices.shape[1], device=self.indices.device)
        return (places < self.counts[:, None]) & (self.indices >= 0) & (self.indices < len(self.cache))

    def distinct_bytes(self) -> int:
        """The least that any kernel must read."""
        return ROW_BYTES * len(torch.unique(self.indices[self.present()]))


def random_cache(rows: int, device: str = "cuda") -> torch.Tensor:
    return torch.randn(rows, LATENT + ROPE, dtype=torch.bfloat16, device=device)


def random_batch(
    cache: torch.Tensor, tokens: int, heads: int, context: int, shared: float = 0, padding: int = 0
) -> Batch:
    """Requests on scattered pages. A request's tokens have the fraction `shared` of their rows in common,
    and draw the rest each for itself. The last `padding` tokens have no rows."""
    device, requests = cache.device, -(-tokens // REQUEST_TOKENS)
    request = torch.arange(tokens, device=device) // REQUEST_TOKENS
    pages = torch.randperm(len(cache) // PAGE_ROWS, device=device)[: requests * -(-context // PAGE_ROWS)]
    selected = min(context, MAX_SELECTED)
    common = torch.rand(requests, context, device=device) < shared * selected / context
    chosen = (torch.rand(tokens, context, device=device) + common[request]).topk(selected).indices
    chosen = chosen.gather(1, torch.rand(tokens, selected, device=device).argsort())
    rows = pages.view(requests, -1)[request].gather(1, chosen // PAGE_ROWS) * PAGE_ROWS + chosen % PAGE_ROWS
    indices = torch.full((tokens, MAX_SELECTED), -1, dtype=torch.int32, device=device)
    indices[: tokens - padding, :selected] = rows[: tokens - padding]
    return _with_queries(cache, indices, heads)


def random_prompt(cache: torch.Tensor, tokens: int, heads: int, context: int) -> Batch:
    """The last tokens of one request. vLLM's own top-k chooses their rows, since the order matters to L2."""
    from vllm import _custom_ops

    device, scores = cache.device, torch.randn(tokens, context, device=cache.device)
    ends = torch.arange(context - tokens + 1, context + 1, dtype=torch.int32, device=device)
    chosen = ends.new_empty(tokens, MAX_SELECTED)
    _custom_ops.top_k_per_row_prefill(scores, 0 * ends, ends, chosen, tokens, *scores.stride(), MAX_SELECTED)
    pages = torch.randperm(len(cache) // PAGE_ROWS, dtype=torch.int32, device=device)
    rows = pages[chosen // PAGE_ROWS] * PAGE_ROWS + chosen % PAGE_ROWS
    return _with_queries(cache, rows.where(chosen >= 0, -1), heads)


def _with_queries(cache: torch.Tensor, indices: torch.Tensor, heads: int) -> Batch:
    return Batch(
        # The absorbed query comes from a product batched over heads.
        cache.new_empty(heads, len(indices), LATENT).normal_().transpose(0, 1),
        cache.new_empty(len(indices), heads, ROPE).normal_(),
        cache,
        indices,
        (indices >= 0).sum(1, dtype=torch.int32),
    )


def reference(batch: Batch) -> torch.Tensor:
    queries = torch.cat((batch.q_latent, batch.q_rope), dim=-1).double()
    results = []
    for query, indices, present in zip(
        *(t.split(32) for t in (queries, batch.indices, batch.present())), strict=True
    ):
        rows = batch.cache[indices.where(present, 0)].double().where(present[..., None], 0)
        weights = (query @ rows.mT * batch.scale).where(present[:, None], -torch.inf).softmax(-1)
        results.append(weights.where(present[:, None], 0) @ rows[..., :LATENT])
    return torch.cat(results)


def flash_attention(batch: Batch, starts: torch.Tensor) -> torch.Tensor:
    """The call that FLASH_ATTN_MLA_SPARSE makes. `starts` counts from 0 to the number of tokens, in int32."""
    from vllm.vllm_flash_attn import flash_attn_interface

    out: torch.Tensor = flash_attn_interface.flash_attn_varlen_func(
        q=batch.q_rope,
        k=batch.cache[:, LATENT:][:, None, None],
        v=batch.cache[:, :LATENT][:, None, None],
        q_v=batch.q_latent,
        max_seqlen_q=1,
        cu_seqlens_q=starts,
        max_seqlen_k=batch.indices.shape[1],
        seqused_k=batch.counts,
        block_table=batch.indices,
        softmax_scale=batch.scale,
        causal=True,
        num_splits=1 if len(batch.q_rope) > 256 else 0,
        fa_version=3,
    )
    return out
