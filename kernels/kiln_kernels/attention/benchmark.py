"""Times kiln's sparse attention against FlashAttention's, beside the time that reading the rows takes."""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kiln_kernels import _options, _timing, attention
from kiln_kernels.attention import _workload
from kiln_kernels.attention._workload import Batch

CALLS = 8  # in one graph, each on other rows
MOST_TOKENS, MOST_PROMPT_TOKENS = 256, 8384
CACHE_ROWS = 4 << 20  # enough for 64 requests of 64k
MOST_ERROR = 1.1  # times FlashAttention's


class Case(NamedTuple):
    context: int
    shared: float = 0
    padded: bool = False
    is_prompt: bool = False

    def batch(self, cache: torch.Tensor, tokens: int, heads: int) -> Batch:
        if self.is_prompt:
            return _workload.random_prompt(cache, tokens, heads, self.context)
        padding = tokens // 4 if self.padded else 0
        return _workload.random_batch(cache, tokens, heads, self.context, self.shared, padding)


CASES = {
    "64k": Case(65536),
    "64k-shared": Case(65536, shared=0.75),
    "2k": Case(2048),
    "1000-padded": Case(1000, padded=True),
    "50": Case(50),
    "prompt-16k": Case(16384, is_prompt=True),
    "prompt-90k": Case(90112, is_prompt=True),
    "prompt-190k": Case(190464, is_prompt=True),
}


class Result(NamedTuple):
    case: str
    heads: int
    tokens: int
    floor_us: float
    kiln_us: float
    flash_us: float
    kiln_error: float
    flash_error: float
    kiln_bytes: int
    flash_bytes: int

    def passes(self) -> bool:
        return self.kiln_us <= self.flash_us and self.kiln_error <= MOST_ERROR * self.flash_error

    def line(self) -> str:
        return (
            f"{self.case:12}{self.heads:6}{self.tokens:7}{self.floor_us:7.1f}{self.kiln_us:7.1f}"
            f"{self.flash_us:7.1f}{self.flash_us / self.kiln_us:7.2f}x"
            f"{self.kiln_error:9.5f}{self.flash_error:9.5f}"
            f"{self.kiln_bytes / 1e6:7.2f}{self.flash_bytes / 1e6:7.2f}{'' if self.passes() else '  FAILS'}"
        )


HEADER = (
    "                              microseconds                 error          peak MB\n"
    "case         heads tokens  floor   kiln  flash    gain     kiln    flash   kiln  flash"
)


def peak_bytes(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def run_all(backend: Callable[[Batch], torch.Tensor], batches: Sequence[Batch]) -> None:
    for batch in batches:
        backend(batch)


def with_values(
    backend: Callable[[Batch], torch.Tensor], product: Callable[..., object], weights: torch.Tensor
) -> Callable[[Batch], torch.Tensor]:
    """The backend, and then the product with the next of several layers' value weights."""
    layers = itertools.cycle(weights)

    def both(batch: Batch) -> torch.Tensor:
        latent = backend(batch)
        out = latent.new_empty(*latent.shape[:2], attention.VALUE)
        product(latent.transpose(0, 1), next(layers), out=out.transpose(0, 1))
        return out

    return both


def measure(
    cache: torch.Tensor,
    name: str,
    heads: int,
    tokens: int,
    bandwidth: float,
    rounds: int,
    values: bool = False,
) -> Result:
    batches = [CASES[name].batch(cache, tokens, heads) for _ in range(CALLS)]
    starts = torch.arange(tokens + 1, dtype=torch.int32, device=cache.device)
    backends: dict[str, Callable[[Batch], torch.Tensor]] = {
        "kiln": lambda batch: attention.sparse_decode(*batch),
        "flash": lambda batch: _workload.flash_attention(batch, starts),
    }
    exact = _workload.reference(batches[0])
    error = {key: _timing.relative_error(backend(batches[0]), exact) for key, backend in backends.items()}
    peak = {key: peak_bytes(functools.partial(backend, batches[0])) for key, backend in backends.items()}
    if values:
        weights = cache.new_empty(CALLS, heads, attention.VALUE, attention.LATENT).normal_().mT
        backends["kiln"] = with_values(backends["kiln"], attention.project_values, weights)
        backends["flash"] = with_values(backends["flash"], torch.bmm, weights)
    graphs = {
        key: _timing.capture(functools.partial(run_all, backend, batches))
        for key, backend in backends.items()
    }
    times = _timing.time_graphs(graphs, rounds)
    return Result(
        name,
        heads,
        tokens,
        sum(batch.distinct_bytes() for batch in batches) / CALLS / bandwidth,
        times["kiln"] / CALLS,
        times["flash"] / CALLS,
        error["kiln"],
        error["flash"],
        peak["kiln"],
        peak["flash"],
    )


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python3 -m kiln_kernels.attention.benchmark", description=__doc__)
    counts = functools.partial(_options.token_counts, most=MOST_TOKENS)
    parser.add_argument("--tokens", type=counts, default=[4, 16, 40, 64], help="such as 4,40 or 1-8")
    parser.add_argument(
        "--prompt-tokens",
        type=functools.partial(_options.token_counts, most=MOST_PROMPT_TOKENS),
        default=[320, 1008, 8192],
        help="the same for the cases of a prompt, which --values leaves as they are",
    )
    parser.add_argument(
        "--heads", type=int, nargs="+", choices=(16, 8), default=[16], help="16 at TP4, 8 at TP8"
    )
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=list(CASES), help="contexts and selections"
    )
    parser.add_argument("--values", action="store_true", help="also time the product that follows attention")
    parser.add_argument("--rounds", type=_options.rounds, default=15, help="replays of each graph")
    parser.add_argument("--out", type=_options.folder, help="a folder for attention.json")
    options = parser.parse_args(words)
    if options.values and max(options.tokens) > attention.MAX_VALUE_TOKENS:
        parser.error(f"--values takes up to {attention.MAX_VALUE_TOKENS} tokens, not {max(options.tokens)}")

    _timing.require_hopper("attention")
    machine, bandwidth = _timing.machine("attention"), _timing.memory_bandwidth()
    print(f"{machine['gpu']}, torch {machine['torch']}; a copy moves {bandwidth / 1e6:.2f} TB/s\n{HEADER}")
    cache = _workload.random_cache(CACHE_ROWS)
    results = []
    for name, heads in itertools.product(options.cases, options.heads):
        is_prompt = CASES[name].is_prompt
        for tokens in options.prompt_tokens if is_prompt else options.tokens:
            values = options.values and not is_prompt
            results.append(measure(cache, name, heads, tokens, bandwidth, options.rounds, values))
            print(results[-1].line(), flush=True)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        report = {
            "machine": machine,
            "bytes_per_us": bandwidth,
            "values": options.values,
            "results": [each._asdict() for each in results],
        }
        (options.out / "attention.json").write_text(json.dumps(report, indent=2) + "\n")
    return 0 if all(result.passes() for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
