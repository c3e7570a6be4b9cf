"""What a gate concludes."""

from dataclasses import dataclass, field

from kiln.formats.server_log import Check
from kiln.gate.judge.compare import Row

PASSED, FAILED, NOT_NEEDED, NOT_RUN = "passed", "failed", "not needed", "not run"


@dataclass(frozen=True)
class Outcome:
    gate: str
    status: str
    summary: str
    checks: list[Check] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def of(cls, gate: str, checks: list[Check], summary: str, rows: list[Row] | None = None) -> "Outcome":
        """Passed with `summary`, unless a check failed; the first that did is then the summary."""
        for check in checks:
            if check.ok is False:
                return cls(gate, FAILED, f"{check.name}: {check.detail}", checks, rows or [])
        return cls(gate, PASSED, summary, checks, rows or [])

    @property
    def satisfied(self) -> bool:
        return self.status in (PASSED, NOT_NEEDED)
