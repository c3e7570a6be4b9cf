"""Times the indexer's logits and top-k beside vLLM's. Exits with 1 if kiln's pair is over 3% slower.

It then times the top-k alone, also on scores that tie. With --ties, a loss there gives the status 1 too.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial

import torch
from vllm import _custom_ops

from kiln_kernels import _timing, fused
from kiln_kernels.fused._workload import (
    LONGEST,
    SCORES,
    random_cache,
    random_prompt,
    random_scores,
    random_step,
)

CASES = ((10, 4, 2000), (10, 4, 8000), (10, 4, 65536), (10, 4, 140000), (1, 4, 65536), (10, 1, 65536))
TOP_CASES = ((40, 65536), (40, 196000), (4, 65536))
# Cached tokens and new ones. vLLM keeps a call's logits under 512 MiB.
PROMPT_CASES = ((0, 8192), (16384, 4096), (90112, 128), (90112, 1008), (190464, 700))
CALLS = 8
MARGIN = 1.03  # for one request the two are level, and either may lead by a run's noise

Top = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def _tops() -> dict[str, Top | None]:
    """None stands for the logits alone. vLLM chooses `cooperative` for up to 64 tokens."""
    scratch = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")

    def radix(name: str, logits: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
        getattr(torch.ops._C, name)(logits, lengths, out, scratch, fused.SELECTED, LONGEST)

    def per_row(logits: torch.Tensor, lengths: torch.Tensor, out: torch.Tensor) -> None:
        _custom_ops.top_k_per_row_decode(
            logits, 1, lengths, out, len(logits), *logits.stride(), fused.SELECTED
        )

    return {
        "kiln logits": None,
        "kiln": fused.index_top,
        "vLLM logits": None,
        "vLLM cooperative": partial(radix, "cooperative_topk"),
        "vLLM persistent": partial(radix, "persistent_topk"),
        "vLLM per-row": per_row,
    }


def measure(cache: torch.Tensor, requests: int, span: int, context: int) -> dict[str, float]:
    """Microseconds for a layer."""
    steps = [random_step(cache, [context] * requests, span) for _ in range(CALLS)]
    schedule = steps[0].schedule()
    out = torch.empty(requests * span, fused.SELECTED, dtype=torch.int32, device="cuda")

    def run(name: str, top: Top | None) -> None:
        for step in steps:
            logits = step.kiln_logits() if name.startswith("kiln") else step.vllm_logits(schedule)
            if top:
                top(logits, step.lengths.view(-1), out)
            del logits  # so that each call writes the same memory, as each layer does

    tops = _tops()
    graphs = {name: _timing.capture(partial(run, name, top)) for name, top in tops.items()}
    return {name: time / CALLS for name, time in _timing.time_graphs(graphs).items()}


def measure_prompt(cached: int, new: int) -> dict[str, float]:
    """Microseconds for a layer."""
    prompt = random_prompt((cached, new))
    out = torch.empty(new, fused.SELECTED, dtype=torch.int32, device="cuda")

    def vllm_top(logits: torch.Tensor) -> None:
        bounds = prompt.starts, prompt.lengths
        _custom_ops.top_k_per_row_prefill(logits, *bounds, out, new, *logits.stride(), fused.SELECTED)

    work: dict[str, Callable[[], object]] = {
        "kiln logits": prompt.kiln_logits,
        "kiln": lambda: fused.index_top(prompt.kiln_logits(), prompt.lengths, out),
        "vLLM logits": prompt.vllm_logits,
        "vLLM": lambda: vllm_top(prompt.vllm_logits()),
    }
    return _timing.time_graphs({name: _timing.capture(each) for name, each in work.items()})


def measure_top(rows: int, length: int, kind: str) -> dict[str, float]:
    """Microseconds for the top-k alone. As in a layer, its scores are in the L2 cache as far as they fit."""
    scores = random_scores(rows, length, kind)
    lengths = torch.full((rows,), length, dtype=torch.int32, device="cuda")
    out = torch.empty(rows, fused.SELECTED, dtype=torch.int32, device="cuda")

    def run(top: Top) -> None:
        for _ in range(CALLS):
            top(scores, lengths, out)

    tops = _tops()
    graphs = {name: _timing.capture(partial(run, top)) for name, top in tops.items() if top}
    return {name: time / CALLS for name, time in _timing.time_graphs(graphs).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ties", action="store_true", help="judge the top-k alone as well")
    args = parser.parse_args()
    _timing.require_hopper("fused")
    print(json.dumps(_timing.machine("fused")))
    cache, bandwidth, slower = random_cache(1 << 16), _timing.memory_bandwidth(), False
    print(" | ".join(["requests", "tokens each", "context", "floor", *_tops()]))
    for requests, span, context in CASES:
        times = measure(cache, requests, span, context)
        floor = requests * context * cache.shape[2] / bandwidth
        print(requests, span, context, *(f"{time:.1f}" for time in (floor, *times.values())), sep=" | ")
        slower |= times["kiln"] > MARGIN * times["vLLM cooperative"]
    print("\ncached | new | kiln logits | kiln | vLLM logits | vLLM")
    for cached, new in PROMPT_CASES:
        times = measure_prompt(cached, new)
        print(cached, new, *(f"{time:.0f}" for time in times.values()), sep=" | ")
        slower |= times["kiln"] > MARGIN * times["vLLM"]
    print(" | ".join(["\nscores", "rows", "length", *(name for name, top in _tops().items() if top)]))
    for kind in SCORES:
        for rows, length in TOP_CASES:
            times = measure_top(rows, length, kind)
            print(kind, rows, length, *(f"{time:.1f}" for time in times.values()), sep=" | ")
            slower |= args.ties and times["kiln"] > MARGIN * times["vLLM cooperative"]
    raise SystemExit(int(slower))


if __name__ == "__main__":
    main()
