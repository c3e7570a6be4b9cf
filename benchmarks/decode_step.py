"""Compare running servers' decode step: its time, its logits and the GPU memory held.

Start one server for each arm, on the same model, then name them, the baseline first:

    python3 benchmarks/decode_step.py control=http://127.0.0.1:8001 default=http://127.0.0.1:8002

Only one arm works at a time while it is being timed, so they may share a GPU.
See docs/develop/performance.md.
"""

import argparse
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from decode import gpu, logits, report, timing
from decode.options import positive, servers_of
from decode.server import BenchmarkError

PROMPTS = 16
# Ordinary tokens in the small GLM's vocabulary and in the real one.
TOKEN_IDS = range(1000, 38000)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("arms", nargs="+", metavar="NAME=URL")
    add("--requests", type=positive(int), nargs="+", default=[1, 5, 10, 16], help="default: %(default)s")
    add("--rounds", type=positive(int), default=6, help="timings of each arm (default: %(default)s)")
    add("--window", type=positive(float), default=0.25, help="seconds in a timing (default: %(default)s)")
    add("--context", type=positive(int), default=2048, help="tokens in a prompt (default: %(default)s)")
    add("--json", action="store_true", help="print every measurement as JSON")
    args = parser.parse_args()
    args.servers = servers_of(parser, args.arms)
    return args


def logit_errors(servers, prompts, counts):
    """Each arm against the baseline at the same batch size; the baseline against itself at another."""

    def replies(server):
        # Fill the prefix cache one prompt at a time: torch keeps a large prefill's memory afterwards.
        for prompt in prompts:
            server.complete([prompt], max_tokens=1)
        return [logits.greedy_replies(server, prompts, count) for count in counts]

    with ThreadPoolExecutor(len(servers)) as pool:
        baseline, *others = pool.map(replies, servers)
    rebatched = [logits.greedy_replies(servers[0], prompts, count) for count in (1, len(prompts))]
    pairs = [zip(baseline, [rebatched[count == 1] for count in counts], strict=True)]
    pairs += [zip(arm, baseline, strict=True) for arm in others]
    return [[logits.compare(*pair) for pair in arm] for arm in pairs]


def measure(args):
    draw = random.Random(0)
    prompts = [draw.choices(TOKEN_IDS, k=args.context) for _ in range(max(PROMPTS, *args.requests))]
    memory_before = {server.name: gpu.memory_mib(server) for server in args.servers}
    errors = logit_errors(args.servers, prompts, args.requests)
    for server in args.servers:  # compile whatever sampling needs before the clock runs
        for count in args.requests:
            server.complete(prompts[:count], max_tokens=4, temperature=1, top_p=0.95)
    times = [timing.interleaved(args.servers, prompts[:n], args.rounds, args.window) for n in args.requests]
    return {
        "schema": 1,
        "gpus": gpu.hardware(),
        "context": args.context,
        "requests": args.requests,
        "baseline": args.servers[0].name,
        "arms": {
            server.name: {
                "step_ms": [by_arm[server.name] for by_arm in times],
                "logit_error": error,
                "gpu_memory_mib": {"before": memory_before[server.name], "after": gpu.memory_mib(server)},
            }
            for server, error in zip(args.servers, errors, strict=True)
        },
    }


def main():
    args = parse_arguments()
    try:
        results = measure(args)
    except BenchmarkError as error:
        sys.exit(f"decode_step: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(json.dumps(results, indent=2) if args.json else report.markdown(results))


if __name__ == "__main__":
    main()
