"""In the image, time the exact router beside vLLM's, and beside the least that a layer's prefill can take.

That is the experts alone, on one of four ranks: the slower of reading them and multiplying at cuBLAS's speed.
"""

import argparse
import functools
import itertools
import json

import torch
from decode import report

from kiln_kernels import _timing
from kiln_vllm.features.exact_router.router import Router
from kiln_vllm.small_glm.design import ROUTED_SCALE, TOP_K, Design
from kiln_vllm.upstream import GroupedTopKRouter

RANK = Design().cut(1, of=4)
WEIGHTS = 3 * RANK.hidden * RANK.expert_width
NVFP4_BYTES = 9 / 16
CALLS = 20


def repeatedly(router, logits):
    for _ in range(CALLS):
        router.select_experts(hidden_states=logits, router_logits=logits)


def measure(experts, tokens, bandwidth, rate):
    bias, logits = 34.5 + 1e-3 * torch.randn(experts), 2 * torch.randn(tokens, experts) - 8
    theirs = GroupedTopKRouter(TOP_K, experts, 1, 1, True, "sigmoid", ROUTED_SCALE, bias)
    routers = {"exact_us": Router(theirs), "vllm_us": theirs}
    graphs = {key: _timing.capture(functools.partial(repeatedly, routers[key], logits)) for key in routers}
    times = {key: us / CALLS for key, us in _timing.time_graphs(graphs).items()}
    floor = max(experts * WEIGHTS * NVFP4_BYTES / bandwidth, 2 * tokens * (TOP_K + 1) * WEIGHTS / rate)
    cost = 100 * (times["exact_us"] - times["vllm_us"]) / floor
    return {"experts": experts, "tokens": tokens, **times, "floor_us": floor, "cost_percent": cost}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "error: no CUDA GPU is visible; a container needs `--gpus all`\n")
    speeds = _timing.memory_bandwidth(), _timing.matrix_rate()
    with torch.device("cuda"), torch.compiler.set_stance("force_eager"):
        rows = [measure(*case, *speeds) for case in itertools.product((168, 256), (256, 1024, 4096, 8384))]
    if args.json:
        print(json.dumps({"gpu": torch.cuda.get_device_name(), "results": rows}, indent=2))
        return
    columns = {"vllm_us": "vLLM's", "exact_us": "exact", "floor_us": "the floor", "cost_percent": "cost, %"}
    table = {f"{r['tokens']} tokens, {r['experts']} experts": [f"{r[k]:.1f}" for k in columns] for r in rows}
    print(report.table(f"Microseconds on one {torch.cuda.get_device_name()}", columns.values(), table))


if __name__ == "__main__":
    main()
