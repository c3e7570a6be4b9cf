"""Time what ten agents lose when their server is replaced, against the first release named.

    python3 benchmarks/rollback.py --out DIR old="$run OLD /glm {vllm}" new="$run -e KILN_HOLD={hold} NEW …"

Each command is run twice, as in traces.py, and both runs must get the same /cache. The first server caches
the agents' histories. The clock runs from its last token until each agent has a token from the second. With
{hold}, which becomes a file in DIR that the server must see, the second gets ready beside the first.
"""

import argparse
import itertools
import shlex
import sys
import time
from contextlib import ExitStack
from pathlib import Path

# The image's own `kiln` has no gates.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from decode import launch, report, turns
from decode.options import positive
from decode.server import BenchmarkError, Server

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import hold
from kiln.gate.measure.traces import lengths
from kiln.gate.measure.traces.player import Player

PHASES = ("the old server stops", "the new one starts", "the histories are read", "in all")


def replace(name, command, folder, agents, scale):
    """Seconds in each phase, and the share of the histories that the second server did not compute."""
    context = launch.context_at(scale)
    sizes = {"cache": max(launch.room_for(agents), context + launch.BLOCK), "context": context}
    sizes["agents"] = len(agents)
    turn, ready = folder / f"{name}.hold", folder / f"{name}.hold{hold.READY}"
    for path in (turn, ready):
        path.unlink(missing_ok=True)
    holds, command = "{hold}" in command, command.replace("{hold}", shlex.quote(str(turn)))
    second = launch.started(command, folder / f"{name}.second.log", **sizes)

    with ExitStack() as stack:
        with launch.serving(command, folder / f"{name}.first.log", **sizes) as api:
            player = Player(api, Server(name, api.url).model(), agents)
            turns.require_whole(player.fill())
            if holds:
                turn.touch()
                player.api, wait = stack.enter_context(second)
                wait(ready.exists, what="the second server's getting ready")
            times = [time.monotonic()]
        times.append(time.monotonic())
        if holds:
            turn.unlink()
        else:
            player.api, wait = stack.enter_context(second)
        wait(lambda: player.api.health() == 200, what="/health")
        times.append(time.monotonic())
        turns.require_whole(run := player.fill())
        times.append(times[-1] + run["seconds"])
    seconds = [after - before for before, after in itertools.pairwise(times)]
    cached, asked = (
        sum(call[key] or 0 for call in run["calls"]) for key in ("cached_tokens", "prompt_tokens")
    )
    return [*seconds, sum(seconds)], cached / asked


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("releases", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--agents", type=positive(int), default=10, help="default: %(default)s")
    parser.add_argument("--scale", type=positive(float), default=1.0, help="the share of every length")
    args = parser.parse_args()
    commands = launch.commands(parser, args.releases)
    agents = lengths.sample(args.agents, lengths.REPLY_TOKENS, args.scale)
    args.out.mkdir(parents=True, exist_ok=True)
    found = {
        name: replace(name, command, args.out.resolve(), agents, args.scale)
        for name, command in commands.items()
    }
    first, (baseline, _) = next(iter(found.items()))
    rows = {
        name: [*(f"{each:.1f}" for each in seconds), f"{seconds[-1] / baseline[-1]:.2f}", f"{cached:.0%}"]
        for name, (seconds, cached) in found.items()
    }
    print(report.table("Seconds", [*PHASES, f"share of {first}'s", "not computed again"], rows, "release"))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, KilnError, ServerFailure, OSError) as error:
        sys.exit(f"rollback: {error}")
