"""Compare running servers on the agents' whole workload: prompts that arrive while others decode.

Start one server for each arm, on the same model, then name them, the baseline first:

    python3 benchmarks/agent_loop.py stock=http://127.0.0.1:8001 default=http://127.0.0.1:8002

Only one arm works at a time, so they may share a GPU. If it holds just one, give each run the same
--keep FILE, and its report has the earlier arms too. See docs/develop/performance.md.
"""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path

# The image's own `kiln` has no gates.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from decode import agents, gpu, kept, report
from decode.options import positive, servers_of
from decode.server import BenchmarkError

from kiln.errors import KilnError
from kiln.gate.measure.agent_loop import Workload
from kiln.system import files

SIZES = ("agents", "turns", "min_history", "max_history", "min_result", "max_result", "output_tokens")

# Columns, and whether more is better.
SPEEDS = {
    "tokens_per_s": ("tokens a second", True),
    "median_first_token_ms": ("first token", False),
    "longest_first_token_ms": ("slowest first token", False),
    "median_stall_ms": ("a turn's longest stall", False),
    "longest_stall_ms": ("the longest of all", False),
    "short_prompt_ms": (f"{agents.SHORT_PROMPT} tokens among nine decoding", False),
    "long_prompt_ms": (f"{agents.LONG_PROMPT:,} tokens alone", False),
}
WORK = {
    "output_tokens": "tokens written",
    "tokens_per_step": "tokens a request gains in a step",
    "computed_prompt_tokens": "prompt tokens computed",
    "loaded_prompt_tokens": "prompt tokens loaded from the host",
    "preemptions": "preemptions",
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("arms", nargs="+", metavar="NAME=URL")
    for name in SIZES:
        flag, default = "--" + name.replace("_", "-"), getattr(Workload, name)
        add(flag, type=positive(int), default=default, metavar="N", help="default: %(default)s")
    add("--rounds", type=positive(int), default=2, metavar="N", help="runs of each arm (default: 2)")
    add("--keep", type=Path, metavar="FILE", help="add the measurements to this JSON file")
    add("--json", action="store_true", help="print every round as JSON")
    args = parser.parse_args()
    args.servers = servers_of(parser, args.arms)
    try:
        # A seed of its own, so that nothing but the histories is cached from an earlier run.
        args.workload = Workload(**{name: getattr(args, name) for name in SIZES}, seed=time.time_ns() // 1000)
    except KilnError as error:
        parser.error(str(error))
    return args


def measure(args):
    rounds = {server.name: [] for server in args.servers}
    for server in args.servers:
        agents.prepare(server, args.workload)
    for number in range(args.rounds):
        workload = dataclasses.replace(args.workload, seed=args.workload.seed + 1 + number)
        # Every other round runs backwards, so that a drift in the GPU's speed cancels.
        for server in reversed(args.servers) if number % 2 else args.servers:
            figures = agents.measure(server, workload)
            rounds[server.name].append(figures)
            print(f"{server.name}: {figures['tokens_per_s']:.0f} tokens a second", file=sys.stderr)
    return rounds


def compare(args):
    conditions = {
        "schema": 1,
        "gpus": gpu.hardware(),
        "sizes": {name: getattr(args, name) for name in SIZES},
    }
    arms = kept.earlier_arms(args.keep, "arms", conditions, args.servers) | measure(args)
    return conditions | {
        "workload": dataclasses.asdict(args.workload),
        "baseline": next(iter(arms)),
        "arms": arms,
    }


def markdown(results):
    baseline, arms = results["baseline"], results["arms"]

    def speed(rounds, name, more_is_better):
        ours, theirs = agents.middle(rounds, name), agents.middle(arms[baseline], name)
        if not (ours and theirs):
            return "none"
        ratio = ours / theirs if more_is_better else theirs / ours
        return f"{ours:.0f}" if rounds is arms[baseline] else f"{ours:.0f} ({ratio:.2f}x)"

    speeds = {
        arm: [speed(rounds, name, better) for name, (_, better) in SPEEDS.items()]
        for arm, rounds in arms.items()
    }
    work = {arm: [f"{round(agents.middle(arms[arm], name), 2):,.10g}" for name in WORK] for arm in arms}
    title = f"Medians of the rounds, with times in ms, and speed over {baseline}"
    return "\n".join(
        [
            report.table(title, [column for column, _ in SPEEDS.values()], speeds),
            report.table("The work of one round", WORK.values(), work),
        ]
    )


def main():
    args = parse_arguments()
    try:
        results = compare(args)
        # Printed first, so that a file that cannot be written loses nothing.
        print(json.dumps(results, indent=2) if args.json else markdown(results))
        if args.keep:
            files.write(args.keep, json.dumps(results, indent=2))
    except (BenchmarkError, KilnError, OSError) as error:
        sys.exit(f"agent_loop: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
