"""Replay real coding agents' traces on each server in turn, and compare them with the first.

    python3 benchmarks/traces.py --out DIR upstream="$run UPSTREAM /glm {vllm}" default="$run …"

A command must keep an OpenAI-compatible server of the small GLM in the foreground. {vllm} and {sglang} become
that server's flags for its port, its cache and the drafts' acceptance. Any other server takes {port}, on
127.0.0.1, and {cache}, in tokens. DIR gathers the logs and figures, so a later command can add an arm, and
one with no arm prints the report again. See docs/develop/performance.md.
"""

import argparse
import json
import re
import shlex
import sys
import time
from pathlib import Path

# The image's own `kiln` has no gates.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from decode import gpu, kept, launch, report, turns
from decode.numbers import as_numbers
from decode.options import positive
from decode.server import BenchmarkError, Server

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.gate.measure.metrics import Gain, totals
from kiln.gate.measure.traces import lengths
from kiln.gate.measure.traces.player import AS_CHAT, Player
from kiln.system import files, programs

# In tokens. By estimate, the real model leaves a KV cache of 500,000 to 600,000 on four H200s.
REAL_CACHE = 550_000
CACHES = ("overflow", "room")


def one_pass(text):
    if not re.fullmatch(r"(chat|tokens):\d+(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected a pass such as chat:0.1 or tokens:0, not {text!r}")
    return text


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("arms", nargs="*", metavar="NAME=COMMAND")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--cache", choices=CACHES, default=CACHES[0], help="the real model's, or room for every history")
    add(
        "--passes",
        type=lambda text: list(map(one_pass, text.split(","))),
        default="chat:0,chat:0.1",
        help="each is chat or tokens, with the share of the traces' pauses (default: %(default)s)",
    )
    add("--agents", type=positive(int), default=10, help="default: %(default)s")
    add("--replies", type=positive(int), default=lengths.REPLY_TOKENS, help="tokens that an agent writes")
    add("--scale", type=positive(float), default=1.0, help="the share of every length, and of the cache")
    add("--limit", type=positive(float), default=120, help="seconds after which a pass begins no turn")
    add(
        "--also",
        type=shlex.split,
        metavar="COMMAND",
        help="run this on each server before it stops; {arm} is its NAME=URL",
    )
    args = parser.parse_intermixed_args()
    args.commands = launch.commands(parser, args.arms)
    if args.scale > 1:
        parser.error("--scale must be at most 1")
    return args


def measure(args, name, api, agents):
    """Each pass's name and figures."""
    model = Server(name, api.url).model()
    player = Player(api, model, agents)

    def metrics():
        return totals(api.call("/metrics").text)

    filled = player.fill()
    turns.require_whole(filled)
    tokens = sum(call["prompt_tokens"] for call in filled["calls"])
    say(f"{name}: {tokens:,} tokens of history, not cached, took {filled['seconds']:.1f} s")
    # The same prompts with other words, so that nothing compiles once the clock runs.
    for seed in ("warm-up", "again, if compiling used up the time"):
        turns.require_whole(run := player.play(seed, longest_reply=8, limit_s=args.limit / 6))
        if len(run["calls"]) == sum(len(agent.turns) for agent in agents):
            break
    for each in args.passes:
        way, _, pauses = each.partition(":")
        form = AS_CHAT if way == "chat" else as_numbers(api, model)
        turns.require_whole(player.fill())  # a pass that rewrote a history has let it grow old in the cache
        before = metrics()
        run = player.play(each, pauses=float(pauses), form=form, limit_s=args.limit)
        yield each, turns.figures(run, Gain(before, metrics()))


def say(text):
    print(text, file=sys.stderr, flush=True)


def compare(args):
    """Returns whether every arm ran. One that fails costs the others nothing."""
    agents = lengths.sample(args.agents, args.replies, args.scale)
    played = [turn for agent in agents for turn in agent.turns]
    context, room = launch.context_at(args.scale), launch.room_for(agents)
    cache = max(context + launch.BLOCK, room if args.cache == "room" else round(REAL_CACHE * args.scale))
    sizes = {name: getattr(args, name) for name in ("agents", "replies", "scale")}
    results, path = {"schema": 1, "gpus": gpu.hardware(), "sizes": sizes}, args.out / "traces.json"
    runs = results["runs"] = kept.earlier_arms(path, "runs", results, [])
    for each in args.passes:
        if again := args.commands.keys() & runs.get(args.cache, {}).get(each, {}):
            raise BenchmarkError(f"{path} has {each} of {min(again)!r} already; give this run another name")
    args.out.mkdir(parents=True, exist_ok=True)

    is_whole = True
    for name, command in args.commands.items():
        log, began = args.out / f"{name}.{args.cache}.log", time.monotonic()
        say(f"{name}: starting with a cache of {cache:,} tokens, where {room:,} would hold all")
        try:
            with launch.serving(command, log, cache=cache, context=context, agents=args.agents) as api:
                say(f"{name}: ready after {time.monotonic() - began:.0f} s")
                for each, figures in measure(args, name, api, agents):
                    say(f"{name}: {each}, {figures['turns a minute']:.1f} turns a minute")
                    runs.setdefault(args.cache, {}).setdefault(each, {})[name] = figures
                    files.write(path, json.dumps(results, indent=1))
                if args.also:
                    with programs.started([w.replace("{arm}", f"{name}={api.url}") for w in args.also]) as it:
                        is_whole &= it.wait() == 0
        except (BenchmarkError, KilnError, ServerFailure) as error:
            say(f"traces: {name} failed: {error}. Its log is {log}")
            is_whole = False

    whole = [turn.scaled(args.scale) for trace in lengths.traces() for turn in trace[1:]]
    found = {f"these {len(played)}": lengths.statistics(played), "all": lengths.statistics(whole)}
    rows = {name: [f"{value:,.0f}" for value in each.values()] for name, each in found.items()}
    print(report.table("The traces, in tokens and seconds", found["all"], rows, "turns"))
    print(turns.markdown(runs, len(played)))
    return is_whole


def main():
    try:
        sys.exit(0 if compare(parse_arguments()) else 1)
    except (BenchmarkError, KilnError, OSError) as error:
        sys.exit(f"traces: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
