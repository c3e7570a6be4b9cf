"""The verdict, computed from the evidence's raw files. Nothing else can make it a pass."""

from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from kiln.errors import KilnError
from kiln.formats.server_log import Check
from kiln.gate.evidence import DONE, Evidence
from kiln.gate.gates import accuracy, command, fixed_work, long_context, replay, startup
from kiln.gate.judge.compare import TOO_NOISY, Row
from kiln.gate.judge.outcome import FAILED, NOT_NEEDED, NOT_RUN, Outcome
from kiln.gate.measure import kernel_time
from kiln.gate.run import logs
from kiln.gate.run.steps import LOG, Run
from kiln.gate.side import BASELINE, CANDIDATE

FILE = "verdict.json"


class Gate(Protocol):
    NAME: str

    def steps(self, evidence: Evidence) -> list[str]:
        """Those that must be done before the gate can be judged."""

    def collect(self, run: Run) -> None: ...
    def judge(self, evidence: Evidence) -> Outcome: ...


_IN_ORDER: list[Gate] = [startup, fixed_work, accuracy, replay, long_context, command]
BY_NAME = {gate.NAME: gate for gate in _IN_ORDER}


@dataclass(frozen=True)
class Verdict:
    outcomes: list[Outcome]
    kernel_ms: kernel_time.Table = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)  # what the candidate's server did not show of its launch

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and all(outcome.satisfied for outcome in self.outcomes)

    @property
    def deciding(self) -> Outcome | None:
        """The gate that failed. A definite failure says more than figures that were too noisy."""
        failed = [outcome for outcome in self.outcomes if outcome.status == FAILED]
        return min(failed, key=only_too_noisy, default=None)

    @property
    def headline(self) -> Row | None:
        """Throughput at full load, if fixed work was compared."""
        return next((outcome.rows[0] for outcome in self.outcomes if outcome.rows), None)

    @property
    def reason(self) -> str:
        if self.deciding:
            return f"{self.deciding.gate}: {self.deciding.summary}"
        measured = [f"; fixed work is {outcome.summary}" for outcome in self.outcomes if outcome.rows]
        return f"every gate passed{''.join(measured)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "reason": self.reason,
            "gates": [asdict(outcome, dict_factory=_as_stored) for outcome in self.outcomes],
            "kernel_ms": self.kernel_ms,
            "unseen": self.unseen,
        }


def _as_stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {BASELINE if name == "baseline" else name: value for name, value in fields}


def only_too_noisy(outcome: Outcome) -> bool:
    return [check.name for check in outcome.checks if check.ok is False] == [TOO_NOISY]


def is_needed(gate: str, evidence: Evidence) -> bool:
    return gate != accuracy.NAME or bool(accuracy.needed_because(evidence))


def judge(evidence: Evidence) -> Verdict:
    """The verdict of a run that has ended."""
    with evidence.reading():
        outcomes = [_unless_it_failed_then(outcome, evidence) for outcome in so_far(evidence)]
        if not any(outcome.status == FAILED for outcome in outcomes):
            for outcome in outcomes:
                if not outcome.satisfied:
                    raise KilnError(f"{evidence.path} is damaged: a step of {outcome.gate} is missing")
        steps = (evidence.step(name) for gate in evidence.run["gates"] for name in evidence.steps_of(gate))
        unseen = {what for step in steps if step["role"] == CANDIDATE for what in step.get("unseen", [])}
        return Verdict(outcomes, kernel_time.table(evidence), sorted(unseen))


def _unless_it_failed_then(outcome: Outcome, evidence: Evidence) -> Outcome:
    """A later kiln may find no fault where the run did. But the run stopped there, so its failure stands."""
    for stored in evidence.json(FILE)["gates"] if outcome.satisfied and evidence.has(FILE) else ():
        if (stored["gate"], stored["status"]) == (outcome.gate, FAILED):
            doubt = Check("today", None, "the files pass this kiln's checks; run the gates again")
            return Outcome(outcome.gate, FAILED, str(stored["summary"]), [doubt])
    return outcome


def so_far(evidence: Evidence) -> list[Outcome]:
    """Accuracy shares the starts of fixed work, so a gate may have its verdict before an earlier one."""
    outcomes: list[Outcome] = []
    for gate in evidence.run["gates"]:
        outcome = judge_gate(gate, evidence)
        going = all(earlier.satisfied for earlier in outcomes)
        if outcome is None or (outcome.status == NOT_NEEDED and not going):
            outcome = Outcome(gate, NOT_RUN, "another gate failed" if going else "an earlier gate failed")
        outcomes.append(outcome)
    return outcomes


def judge_gate(gate: str, evidence: Evidence) -> Outcome | None:
    """The gate's own checks, and one that all share: the candidate stayed up, with a clean log.

    None if it has not been measured to its end.
    """
    if not is_needed(gate, evidence):
        return Outcome(gate, NOT_NEEDED, "the two records agree on all that computes")
    faults: list[str] = []
    for name in evidence.steps_of(gate):
        step = evidence.step(name)
        if step["role"] == CANDIDATE:
            kept = logs.kept_faults((evidence / name).text(LOG), evidence.plan.startup, evidence.version)
            faults += [f"{name}/{LOG}: {line[:300]}" for line in [*step.get("faults", []), *kept]]
        if step["failure"]:
            failed = Check("the candidate's server", False, f"{step['failure']}; see {name}/{LOG}")
            shown = list(dict.fromkeys(faults))[:3]
            return Outcome.of(gate, [failed, *(Check("fault", False, fault) for fault in shown)], "")
    if not all((evidence / name).has(DONE) for name in BY_NAME[gate].steps(evidence)):
        return None
    outcome = BY_NAME[gate].judge(evidence)
    clean = Check("fallbacks and crashes", not faults, faults[0] if faults else "none in the candidate's log")
    # A fallback is the cause of whatever else went wrong, so it leads.
    checks = [clean, *outcome.checks] if faults and outcome.rows else [*outcome.checks, clean]
    return Outcome.of(gate, checks, outcome.summary, outcome.rows)
