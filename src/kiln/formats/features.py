"""What an image says of its features, and what a server reports of each while it starts."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import TypedDict

from kiln.formats.switches import is_on

_MARK = "kiln feature "
_REPORT = re.compile(rf'{_MARK}(\{{"feature": .*"\}})')
UNREPORTED = "vLLM did not reach its code"


class Feature(TypedDict):
    """A feature.toml, with its defaults filled in. docs/develop/features.md describes each key."""

    name: str
    summary: str
    why: str
    drop_when: str
    switch: str
    patches: list[str]
    kernels: list[str]
    requires: list[str]
    needs: list[str]
    reports: str
    extends: dict[str, str]


@dataclass(frozen=True)
class Report:
    feature: str
    rank: int | None  # None for a process that is no rank, such as the scheduler's
    active: bool
    detail: str  # what it does here, or else why it does nothing

    @property
    def line(self) -> str:
        return f"{_MARK}{json.dumps(asdict(self))}"


def expected(manifests: Iterable[Feature], environ: Mapping[str, str], ranks: int) -> list[Report]:
    """A report for each feature that is asked for and each process that owes one, as if none had come."""
    return [
        Report(manifest["name"], rank, False, UNREPORTED)
        for manifest in manifests
        if manifest["reports"] and (not manifest["switch"] or is_on(manifest["switch"], environ))
        for rank in (range(ranks) if manifest["reports"] == "rank" else [None])
    ]


def parse(lines: Iterable[str]) -> list[Report]:
    """The reports among a log's lines. One that another process's output broke into is lost."""
    found = []
    for match in filter(None, map(_REPORT.search, lines)):
        try:
            found.append(Report(**json.loads(match[1])))
        except (ValueError, TypeError):
            continue
    return found


def states(reports: Iterable[Report]) -> list[Report]:
    """One report for each feature and rank. It is active if any layer says so, as the draft's may not."""
    best: dict[tuple[str, int | None], Report] = {}
    for report in sorted(reports, key=lambda each: (not each.active, each.detail == UNREPORTED)):
        best.setdefault((report.feature, report.rank), report)
    return sorted(best.values(), key=lambda each: (each.feature, each.rank or 0))


def faults(found: Iterable[Report]) -> dict[str, str]:
    """For each feature that is not active everywhere, where and why not."""
    ranks: dict[str, dict[str, list[int | None]]] = {}
    for state in states(found):
        if not state.active:
            ranks.setdefault(state.feature, {}).setdefault(state.detail, []).append(state.rank)
    return {
        feature: "; ".join(
            why if where == [None] else f"{why} (rank {', '.join(map(str, where))})"
            for why, where in reasons.items()
        )
        for feature, reasons in ranks.items()
    }
