"""The user's files, read before anything is stopped: a bad line must not come to light hours into a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.gate.evidence import json_digest
from kiln.gate.gates import accuracy, command, replay
from kiln.gate.measure.traces import lengths
from kiln.gate.plan.model import Plan


@dataclass(frozen=True)
class Inputs:
    items: dict[str, Sequence[Any]] = field(default_factory=dict)  # what each gate sends
    digests: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of questions or calls, by the gate that needs them


def read(plan: Plan, gates: Sequence[str], differences: Sequence[str], folder: Path, channel: str) -> Inputs:
    """`differences` are the reasons why a candidate may compute other numbers than the baseline."""
    found = Inputs()

    def require(value: str, key: str, gate: str, why: str = "") -> str:
        if not value.strip():
            raise KilnError(
                f"the {gate} gate needs {key} in the plan{why}; `kiln gate --print-plan` shows every key, "
                f"and `kiln policy {channel} --gates` sets the gates that are demanded"
            )
        return value

    if accuracy.NAME in gates and differences:
        why = f", as the candidate may compute other numbers ({differences[0]})"
        path = folder / require(plan.accuracy.questions, "accuracy.questions", accuracy.NAME, why)
        found.items[accuracy.NAME] = questions = accuracy.read_questions(path, plan.accuracy.limit)
        found.digests["questions"] = json_digest([[each.text, each.expected] for each in questions])
        found.counts[accuracy.NAME] = len(questions)
    if replay.NAME in gates and plan.replay.traces:
        found.items[replay.NAME] = agents = lengths.sample(plan.replay.streams, scale=plan.replay.trace_scale)
        found.counts[replay.NAME] = sum(1 + len(agent.turns) for agent in agents)
    elif replay.NAME in gates:
        name = require(plan.replay.calls, "replay.calls", replay.NAME, ", or replay.traces = true")
        found.items[replay.NAME] = calls = replay.read_calls(folder / name)
        found.digests["calls"] = json_digest([json_digest([call.route, call.body]) for call in calls])
        found.counts[replay.NAME] = len(calls)
    if command.NAME in gates:
        require(plan.command.run, "command.run", command.NAME)
    return found
