"""Random operands for the indexer, as vLLM lays them out, and vLLM's own kernels on them."""

from typing import NamedTuple

import torch

from kiln_kernels import fused

LONGEST = 196608
SCORES = ("distinct", "repeated line", "few values", "mostly zero")
_KEY_BYTES = fused.PAGE * fused.INDEX_DIM


class Step(NamedTuple):
    queries: torch.Tensor
    weights: torch.Tensor
    cache: torch.Tensor
    page_table: torch.Tensor
    lengths: torch.Tensor

    def kiln_logits(self) -> torch.Tensor:
        return fused.index_logits(*self, LONGEST)

    def schedule(self) -> torch.Tensor:
        """What vLLM works out for DeepGEMM once a step."""
        from vllm.utils.deep_gemm import get_paged_mqa_logits_metadata

        multiprocessors = torch.cuda.get_device_properties(self.cache.device).multi_processor_count
        result: torch.Tensor = get_paged_mqa_logits_metadata(self.lengths, fused.PAGE, multiprocessors)
        return result

    def vllm_logits(self, schedule: torch.Tensor) -> torch.Tensor:
        from vllm.utils.deep_gemm import fp8_fp4_paged_mqa_logits

        queries = (self.queries.unflatten(0, self.lengths.shape), None)
        operands = (self.cache.unsqueeze(2), self.weights, self.lengths, self.page_table, schedule)
        result: torch.Tensor = fp8_fp4_paged_mqa_logits(queries, *operands, max_model_len=LONGEST)
        return result

    def reference(self, token: int) -> torch.Tensor:
        """One token's logits in float64."""
        length = int(self.lengths.view(-1)[token])
        pages = self.page_table[token // self.lengths.shape[1], : -(-length // fused.PAGE)]
        keys, scales = split_pages(self.cache[pages])
        return _exact(self.queries[token], self.weights[token], keys[:length], scales[:length])


class Prompt(NamedTuple):
    queries: torch.Tensor
    weights: torch.Tensor
    keys: torch.Tensor
    scales: torch.Tensor
    starts: torch.Tensor
    lengths: torch.Tensor
    longest: int

    def kiln_logits(self) -> torch.Tensor:
        return fused.prompt_logits(*self)

    def vllm_logits(self) -> torch.Tensor:
        from vllm.utils.deep_gemm import fp8_fp4_mqa_logits

        operands = (self.queries, None), (self.keys, self.scales), self.weights
        ends = self.starts + self.lengths
        result: torch.Tensor = fp8_fp4_mqa_logits(*operands, self.starts, ends, self.longest)
        return result

    def reference(self, token: int) -> torch.Tensor:
        own = slice(start := int(self.starts[token]), start + int(self.lengths[token]))
        return _exact(self.queries[token], self.weights[token], self.keys[own], self.scales[own])


def _exact(
    query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    return (keys.double() @ query.double().T).relu() @ weights.double() * scales


def split_pages(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of each slot's FP8 key and of its scale."""
    pages = cache.flatten(1)
    keys = pages[:, :_KEY_BYTES].reshape(-1, fused.INDEX_DIM).view(torch.float8_e4m3fn)
    return keys, pages[:, _KEY_BYTES:].reshape(-1).view(torch.float32)


def random_scores(rows: int, length: int, kind: str, device: str = "cuda") -> torch.Tensor:
    """Rows of the indexer's logits, of a kind in SCORES."""
    scores = torch.randn(rows, LONGEST, device=device)
    if kind == "repeated line":  # a log that says one line of 16 tokens over and over
        scores = scores[:, :16].repeat(1, LONGEST // 16)
    elif kind == "few values":
        scores = (2 * scores).round()
    elif kind == "mostly zero":  # ReLU has left fewer scores than are selected
        scores = torch.where(torch.rand_like(scores) < fused.SELECTED / 2 / length, scores.abs(), 0.0)
    return scores


def _fp8(*shape: int) -> torch.Tensor:
    return (60 * torch.randn(*shape, device="cuda")).clamp_(-448, 448).to(torch.float8_e4m3fn)


def random_cache(pages: int) -> torch.Tensor:
    scales = torch.empty(pages, fused.PAGE, device="cuda").uniform_(0.01, 0.02)
    parts = [_fp8(pages, _KEY_BYTES).view(torch.uint8), scales.view(torch.uint8)]
    return torch.cat(parts, dim=1).view(pages, fused.PAGE, -1)


def random_step(cache: torch.Tensor, contexts: list[int], span: int) -> Step:
    """A request for each context, whose last `span` tokens are being decoded. Zero stands for padding."""
    tokens = len(contexts) * span
    lengths = [[max(context - span + 1 + i, 0) for i in range(span)] for context in contexts]
    return Step(
        _fp8(tokens, fused.INDEX_HEADS, fused.INDEX_DIM),
        torch.randn(tokens, fused.INDEX_HEADS, device="cuda"),
        cache,
        torch.randint(len(cache), (len(contexts), LONGEST // fused.PAGE), dtype=torch.int32, device="cuda"),
        torch.tensor(lengths, dtype=torch.int32, device="cuda"),
    )


def random_prompt(*requests: tuple[int, int]) -> Prompt:
    """Each request is a number of cached tokens, and of new ones."""
    starts: list[int] = []
    lengths: list[int] = []
    keys = 0
    for cached, new in requests:
        starts += [keys] * new
        lengths += range(cached + 1, cached + new + 1)
        keys += cached + new
    return Prompt(
        _fp8(len(starts), fused.INDEX_HEADS, fused.INDEX_DIM),
        torch.randn(len(starts), fused.INDEX_HEADS, device="cuda"),
        _fp8(keys, fused.INDEX_DIM),
        torch.empty(keys, device="cuda").uniform_(0.01, 0.02),
        torch.tensor(starts, dtype=torch.int32, device="cuda"),
        torch.tensor(lengths, dtype=torch.int32, device="cuda"),
        max(lengths),
    )
