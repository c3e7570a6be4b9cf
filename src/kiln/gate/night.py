"""The evidence of a night, which is one run with [[arms]]: the screening, and each finalist's gates."""

import re
from functools import cached_property
from pathlib import Path
from typing import TypedDict

from kiln.formats.schema import Json
from kiln.gate.evidence import FINALISTS, Evidence, Records, StoredSide, unfinished_or_new
from kiln.gate.plan import plan_file
from kiln.gate.plan.model import Plan
from kiln.gate.side import Side

VERSION = 1


class _Header(TypedDict):
    channel: str
    plan: Json
    hardware: Json
    control: StoredSide
    arms: list[StoredSide]
    differences: list[list[list[str]]]  # for each arm, the rows of `differences.between`


class Night(Records):
    HEADER = "arms.json"

    @cached_property
    def run(self) -> _Header:
        return self._header(VERSION, _Header)

    @cached_property
    def plan(self) -> Plan:
        return plan_file.from_table(self.run["plan"], str(self.path / self.HEADER))

    @property
    def baseline(self) -> Side:
        return Side.from_json(self.run["control"])

    @cached_property
    def arms(self) -> dict[str, Side]:
        return {str(side.arm): side for side in map(Side.from_json, self.run["arms"])}

    @property
    def differences(self) -> dict[str, list[list[str]]]:
        return dict(zip(self.arms, self.run["differences"], strict=True))

    def finalist(self, arm: str) -> Evidence:
        return Evidence(self.path / FINALISTS / arm)


def begin(root: Path, run: Json) -> Night:
    return unfinished_or_new(Night, root / f"{run['channel']}-arms", {"version": VERSION, **run})


def all_under(root: Path) -> list[Night]:
    """Oldest first. `root` may be one night itself."""
    folders = [path.parent for pattern in ("", "*/") for path in root.glob(pattern + Night.HEADER)]
    return [
        Night(path)
        for path in sorted(folders, key=lambda path: int(f"0{re.split(r'[^0-9]', path.name)[-1]}"))
    ]
