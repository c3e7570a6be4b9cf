"""What other runs have tried against the same baseline, as a night finds it when it begins."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from kiln.errors import KilnError
from kiln.gate import evidence as evidences
from kiln.gate import night as nights
from kiln.gate.evidence import SEAL, Records
from kiln.gate.judge import verdict
from kiln.gate.night import Night
from kiln.gate.side import Side
from kiln.system.progress import say

_FILE = "earlier.json"
RANKING = "ranking.json"


class Attempt(TypedDict):
    run: str  # its folder's name
    time: str
    arm: str | None
    candidate: str
    status: str
    reason: str
    change: float | None
    same_as: str | None  # the arm of this night that is the same candidate


def record(night: Night, roots: Sequence[Path]) -> None:
    """Kept with the night, so that its report needs no other folder."""
    found: list[Attempt] = []
    for root in dict.fromkeys(root.resolve() for root in roots):
        singles = [each for each in evidences.all_under(root) if each.path.parent == root and each.has(SEAL)]
        others = [each for each in nights.all_under(root) if each.has(RANKING)]
        runs: list[Night | evidences.Evidence] = [*singles, *others]
        for run in runs:
            # A damaged folder of another run must not stop this one.
            with contextlib.suppress(KilnError, OSError), run.reading():
                if run.path != night.path.resolve() and night.baseline.may_equal(run.baseline):
                    found += list(_attempts(run, night))
    night.write_json(_FILE, sorted(found, key=lambda each: each["time"]))
    for each in found:
        if each["same_as"]:
            say(f"the arm {each['same_as']} was tried before, in {each['run']} ({each['status']})")


def read(night: Night) -> list[Attempt]:
    return night.typed(_FILE, list[Attempt])


def _attempts(run: Night | evidences.Evidence, night: Night) -> Iterator[Attempt]:
    def attempt(side: Side, status: str, reason: str, change: float | None) -> Attempt:
        return Attempt(
            run=run.path.name,
            time=_began(run),
            arm=side.arm,
            candidate=side.describe(),
            status=status,
            reason=reason,
            change=change,
            same_as=next((arm for arm, ours in night.arms.items() if ours.may_equal(side)), None),
        )

    if isinstance(run, Night):
        for arm in run.json(RANKING)["arms"]:
            yield attempt(run.arms[arm["name"]], arm["status"], arm["reason"], arm["change"])
        return
    stored = run.json(verdict.FILE)
    change = next((gate["rows"][0]["change"] for gate in stored["gates"] if gate["rows"]), None)
    yield attempt(run.candidate, "passed" if stored["passed"] else "failed", stored.get("reason", ""), change)


def _began(run: Records) -> str:
    steps = (evidences.Folder(path.parent).json(path.name) for path in run.path.rglob(evidences.DONE))
    return min((str(step["began"]) for step in steps), default="")
