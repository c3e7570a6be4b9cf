"""One run of the gates, from checking the plan's inputs to sealing the evidence."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.gate import evidence as evidences
from kiln.gate.evidence import Evidence
from kiln.gate.gates import accuracy, fixed_work, long_context
from kiln.gate.judge import verdict
from kiln.gate.judge.outcome import FAILED
from kiln.gate.plan import inputs
from kiln.gate.plan.model import Plan
from kiln.gate.report import page
from kiln.gate.run import downtime, hardware
from kiln.gate.run.guard import guarded, say
from kiln.gate.run.launchers.base import QUERY_TIMEOUT_S, Launcher
from kiln.gate.run.servers import Servers
from kiln.gate.run.shell import ending
from kiln.gate.run.side import BASELINE, CANDIDATE, Side
from kiln.gate.run.steps import CandidateFailed, Run
from kiln.release.weights.listing import Listing
from kiln.system import locks


@dataclass(frozen=True)
class Job:
    channel: str
    plan: Plan
    gates: Sequence[str]
    launcher: Launcher
    root: Path  # where runs are kept
    home: Path  # where they are kept by default, which every run on this ledger knows
    releases: int  # how many the channel has had
    weights: Mapping[str, Listing]  # the sides' lists, by digest


@dataclass(frozen=True)
class Finish:
    evidence: Evidence
    verdict: verdict.Verdict
    problems: list[str]  # with bringing the pinned release back


def estimate(job: Job) -> downtime.Estimate:
    """It checks the plan's inputs and looks at what runs, but changes nothing."""
    return _estimate(job, inputs.read(job.plan, job.gates, job.launcher, job.channel))


def run_gates(job: Job, *, pinned: Callable[[], Side], announce: Callable[[str, bool], None]) -> Finish:
    """Run or resume the gates. `pinned` says what to bring back; `announce` gets the evidence's digest."""
    launcher, shell, plan = job.launcher, job.launcher.shell, job.plan
    given = inputs.read(plan, job.gates, launcher, job.channel)
    with _alone(job):
        expected = _estimate(job, given)
        facts = {
            "channel": job.channel,
            "releases": job.releases,
            "gates": job.gates,
            "hardware": hardware.describe(plan.server, shell),
            "inputs": given.digests,
            "counts": given.counts,
            "plan": asdict(plan),
            BASELINE: launcher.baseline.to_json(),
            CANDIDATE: launcher.candidate.to_json(),
        }
        evidence = evidences.begin(job.root, facts)
        if launcher.candidate.weights:
            evidence.write_json(evidences.WEIGHTS, job.weights[launcher.candidate.weights].files)
        shell.journal = evidence.note_command
        resuming = any(map(evidence.has, job.gates))
        say(f"{'resuming' if resuming else 'keeping evidence in'} {evidence.path}")
        say(f"{'from its beginning, ' * resuming}{expected.describe()}")
        launcher.prepare()
        if fixed_work.NAME in job.gates or long_context.NAME in job.gates:
            _try_load_generator(launcher)
        servers = Servers(launcher, plan, job.weights)
        with guarded(shell, lambda: _restore(launcher, pinned)) as problems:
            _collect(Run(evidence, plan, shell.folder, servers, lambda: _hopeless(evidence)))
            result = _conclude(evidence)
            evidence.seal(lambda digest: announce(digest, result.passed))
    return Finish(evidence, result, problems)


def _estimate(job: Job, given: inputs.Inputs) -> downtime.Estimate:
    job.launcher.look()
    measured = [gate for gate in job.gates if gate != accuracy.NAME or gate in given.counts]
    return downtime.estimate(job.plan, measured, job.launcher, given.counts, job.root, job.channel)


def _collect(run: Run) -> None:
    evidence = run.evidence
    if accuracy.NAME in evidence.run["gates"] and verdict.is_needed(accuracy.NAME, evidence):
        run.errands += accuracy.tasks(run)
    for gate in evidence.run["gates"]:
        if verdict.is_needed(gate, evidence):
            with contextlib.suppress(CandidateFailed):
                verdict.BY_NAME[gate].collect(run)
        outcome = verdict.judge_gate(gate, evidence)
        if outcome:
            say(f"{gate}: {outcome.status}")
        if not (outcome and outcome.satisfied):
            return


def _hopeless(evidence: Evidence) -> bool:
    return any(
        each.status == FAILED and not verdict.only_too_noisy(each) for each in verdict.so_far(evidence)
    )


def _conclude(evidence: Evidence) -> verdict.Verdict:
    result = verdict.judge(evidence)
    evidence.write_json(verdict.FILE, result.to_json())
    evidence.write_text(page.FILE, page.page(evidence, result))
    return result


def _restore(launcher: Launcher, pinned: Callable[[], Side]) -> None:
    launcher.shell.journal = None  # the evidence may be sealed by now, or its disk full
    if not launcher.stops_production:
        launcher.stop()
        return
    side = pinned()
    say(f"bringing back the pinned release, {side.short_digest}")
    try:
        launcher.restore(side)
    except ServerFailure as error:
        raise KilnError(str(error)) from None
    say("the pinned release is running again")


def _try_load_generator(launcher: Launcher) -> None:
    tried = launcher.shell.run([*launcher.bench_command(), "--help"], timeout=QUERY_TIMEOUT_S)
    if not tried.ok:
        raise KilnError(f"the load generator (server.bench) {ending(tried)}")


@contextlib.contextmanager
def _alone(job: Job) -> Iterator[None]:
    """One run for each channel of a ledger, and for each address and container of this machine.

    The guard inherits these locks, so a new run also waits for a crashed run's recovery.
    """
    same_channel = (
        f"another `kiln gate {job.channel}` is running, or is still bringing the pinned release back"
    )
    wanted = {folder.resolve() / f".{job.channel}.lock": same_channel for folder in (job.home, job.root)}
    # Not TMPDIR, which may differ between two users' runs.
    shared = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
    for claim in job.launcher.claims():
        name = f"kiln-gate-{hashlib.sha256(claim.encode()).hexdigest()[:16]}.lock"
        wanted[shared / name] = f"another `kiln gate` on this machine is using {claim}; let it finish"
    with contextlib.ExitStack() as held:
        for path, refusal in wanted.items():
            try:
                held.enter_context(locks.held(path, "gating", timeout=0))
            except locks.Busy:
                raise KilnError(refusal) from None
        yield
