"""Time running servers' decode step at a long context, beside the time that reading its bytes would take.

    python3 benchmarks/decode_floor.py /cache/deep-glm/config.json stock=http://127.0.0.1:8001

At full depth a GPU holds one server. Give each run the same --keep FILE, and its report has the earlier arms
too, with the first as the baseline. With no server it prints the floor alone.
See docs/develop/performance.md.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from statistics import median

# The image's own `kiln` has no gates, and only some images have kiln's kernels.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))
sys.path.append(str(Path(__file__).resolve().parents[1] / "kernels"))

from decode import floor, gpu, kept, report, timing
from decode.options import positive, servers_of
from decode.server import BenchmarkError

from kiln.errors import KilnError
from kiln.gate.measure.agent_loop import TOKEN_IDS
from kiln.system import files


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("config", type=Path, help="the model's config.json")
    add("arms", nargs="*", metavar="NAME=URL")
    add("--requests", type=positive(int), nargs="+", default=[1, 10], help="default: %(default)s")
    add("--context", type=positive(int), default=65536, help="tokens in a prompt (default: %(default)s)")
    add(
        "--shared", type=int, help="tokens that all prompts begin with, so that they fit (default: a quarter)"
    )
    add("--ranks", type=positive(int), default=1, help="the servers' TP size (default: %(default)s)")
    add("--bandwidth", type=positive(float), default=4.23, help="TB/s (default: %(default)s, an H200's copy)")
    add("--rounds", type=positive(int), default=4, help="timings of each arm (default: %(default)s)")
    add("--window", type=positive(float), default=2.0, help="seconds in a timing (default: %(default)s)")
    add("--keep", type=Path, metavar="FILE", help="add the measurements to this JSON file")
    add("--json", action="store_true", help="print every measurement as JSON")
    args = parser.parse_intermixed_args()
    args.servers = servers_of(parser, args.arms)
    args.shared = args.context // 4 if args.shared is None else args.shared
    if not 0 <= args.shared < args.context:
        parser.error(f"--shared must be 0 or more, and less than the context of {args.context}")
    return args


def plan(args):
    config = floor.read_config(args.config)
    work = {name: getattr(args, name) for name in ("requests", "context", "shared", "ranks", "bandwidth")}
    work["bytes"] = [
        floor.step_bytes(config, n, args.context, args.shared, args.ranks) for n in args.requests
    ]
    return {"schema": 1, "gpus": gpu.hardware(), "work": work}


def measure(args):
    draw = random.Random(0)
    start = draw.choices(TOKEN_IDS, k=args.shared)
    prompts = [
        start + draw.choices(TOKEN_IDS, k=args.context - args.shared) for _ in range(max(args.requests))
    ]
    for server in args.servers:
        for prompt in prompts:  # into the prefix cache
            server.complete([prompt], max_tokens=1)
        for count in args.requests:  # compile whatever sampling needs before the clock runs
            server.complete(prompts[:count], max_tokens=4, temperature=1, top_p=0.95)
    times = [timing.interleaved(args.servers, prompts[:n], args.rounds, args.window) for n in args.requests]
    return {server.name: [by_arm[server.name] for by_arm in times] for server in args.servers}


def markdown(results):
    work, arms = results["work"], results["step_ms"]
    counts = [f"{count} request{'s' * (count > 1)}" for count in work["requests"]]
    floors = [sum(parts.values()) / (work["bandwidth"] * 1e9) for parts in work["bytes"]]
    read = {part: [f"{parts[part] / 1e9:.2f}" for parts in work["bytes"]] for part in work["bytes"][0]}
    steps = {f"the floor, at {work['bandwidth']} TB/s": [f"{ms:.2f}" for ms in floors]}
    baseline = next(iter(arms), None)
    for name, times in arms.items():
        steps[name] = [
            f"{median(ours):.2f} ({min(ours):.2f} to {max(ours):.2f}), {median(theirs) / median(ours):.2f}x, "
            f"{least / median(ours):.0%}"
            for ours, theirs, least in zip(times, arms[baseline], floors, strict=True)
        ]
    detail = f" (fastest to slowest round), speed over {baseline}, and the floor's share" if arms else ""
    title = f"GB that a rank reads in a step, at {work['context']:,} tokens of context"
    return "\n".join(
        [report.table(title, counts, read, "part"), report.table(f"Step in ms{detail}", counts, steps)]
    )


def main():
    args = parse_arguments()
    try:
        results = plan(args)
        results["step_ms"] = kept.earlier_arms(args.keep, "step_ms", results, args.servers) | measure(args)
        # Printed first, so that a file that cannot be written loses nothing.
        print(json.dumps(results, indent=2) if args.json else markdown(results))
        if args.keep:
            files.write(args.keep, json.dumps(results, indent=2))
    except (BenchmarkError, KilnError, OSError) as error:
        sys.exit(f"decode_floor: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
