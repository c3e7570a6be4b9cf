"""One run, from the estimate to the sealed evidence. A plan's arms are screened, and meet the gates in turn.

A single candidate is the case with nothing to screen.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

from kiln.deploy import lock
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.gate import evidence as evidences
from kiln.gate import night as nights
from kiln.gate.evidence import RUN, SEAL, Evidence
from kiln.gate.gates import accuracy, fixed_work, long_context
from kiln.gate.job import Job, Trial
from kiln.gate.judge import ranking, standings, verdict
from kiln.gate.judge.attempts import Notebook
from kiln.gate.judge.outcome import FAILED
from kiln.gate.night import Night
from kiln.gate.report import earlier, night_page, night_summary, page
from kiln.gate.run import downtime, hardware
from kiln.gate.run.deadline import Deadline, OutOfTime
from kiln.gate.run.guard import guarded
from kiln.gate.run.launchers.base import QUERY_TIMEOUT_S, Launcher
from kiln.gate.run.servers import Servers
from kiln.gate.run.shell import ending
from kiln.gate.run.steps import CandidateFailed, Run
from kiln.gate.side import BASELINE, CANDIDATE, Side
from kiln.gate.stages import kernels, screening
from kiln.release.ledger import ledger_file
from kiln.system import locks, times
from kiln.system.progress import say


@dataclass(frozen=True)
class Finish:
    records: Evidence | Night  # not sealed, if the time ran out
    problems: list[str]  # with bringing the pinned release back


def run(job: Job, *, back_by: datetime | None, reason: str, by: str | None) -> Finish:
    """Run or resume the job, and note each verdict in the ledger."""
    launcher = job.launcher
    with _alone(job):
        expected = downtime.estimate(job)
        deadline = Deadline(back_by, expected.down, expected.load_s)
        deadline.require_time()
        notebook = Notebook(job.ledger, job.channel, launcher.baseline.digest, reason, by)
        runner = _Runner(job, deadline, notebook, hardware.describe(job.plan.server, launcher.shell))
        records = runner.begin()
        launcher.shell.journal = records.note_command
        resuming = any(path.is_dir() for path in records.path.iterdir())
        say(f"{'resuming' if resuming else 'keeping evidence in'} {records.path}")
        say(f"{'from its beginning, ' * resuming}{expected.describe()}")
        if back_by:
            say(f"whatever is left undone, the run ends by {times.utc(back_by)}")
        launcher.prepare()
        if expected.arms or fixed_work.NAME in job.gates or long_context.NAME in job.gates:
            _try_load_generator(launcher)
        deadline.require_time()  # the images may have been slow to arrive
        with guarded(launcher.shell, lambda: _restore(job, expected.down)) as problems:
            try:
                if isinstance(records, Night):
                    runner.rank(records, expected.seconds - expected.screening_s)
                else:
                    runner.gate(job.trials[0], records)
            except OutOfTime:
                say("the time is up")
        if isinstance(records, Night):
            runner.conclude(records)
    return Finish(records, problems)


@dataclass(frozen=True)
class _Runner:
    job: Job
    deadline: Deadline
    notebook: Notebook
    hardware: Json

    def begin(self) -> Evidence | Night:
        job, each = self.job, [self._facts(trial) for trial in self.job.trials]
        if not job.plan.arms:
            return evidences.begin(job.root, each[0])
        shared = {key: each[0][key] for key in ("channel", "releases", "gates", "hardware", BASELINE)}
        own = {key: [facts[key] for facts in each] for key in ("inputs", "differences")}
        arms, plan = [facts[CANDIDATE] for facts in each], asdict(replace(job.plan, arms=[]))
        night = nights.begin(job.root, shared | own | {"plan": plan, "arms": arms})
        earlier.record(night, [job.root, job.home])
        return night

    def _facts(self, trial: Trial) -> Json:
        return {
            "channel": self.job.channel,
            "releases": self.job.releases,
            "gates": self.job.gates,
            "hardware": self.hardware,
            "inputs": self.job.inputs.digests,
            "counts": self.job.inputs.counts,
            "plan": asdict(trial.plan),
            "differences": trial.differences,
            BASELINE: self.job.launcher.baseline.to_json(),
            CANDIDATE: trial.candidate.to_json(),
        }

    def rank(self, night: Night, gates_s: float) -> None:
        """Screen the arms, then give them the gates in that order until one passes."""
        job, deadline = self.job, self.deadline
        with deadline.enforced():
            kernels.collect(night, job.launcher)
            servers = Servers(job.launcher, job.plan, job.weights, deadline)
            screening.collect(night, servers, lambda: deadline.left() - gates_s)
        finalists = screening.judge(night).finalists
        trials = {each.candidate.arm: each for each in job.trials}
        for arm, share in zip(finalists, ranking.shares(len(finalists)), strict=True):
            evidence = night.finalist(arm)
            if not evidence.has(SEAL):
                say(f"the arm {arm} meets the gates")
                evidence.write_json(
                    RUN, {"version": evidences.VERSION, "share": share, **self._facts(trials[arm])}
                )
                self.gate(trials[arm], evidence)
            if verdict.judge(evidence).passed:
                return

    def gate(self, trial: Trial, evidence: Evidence) -> None:
        """Every start here is new, so none of them has had a part in choosing the candidate."""
        job, candidate = self.job, trial.candidate
        if candidate.weights:
            evidence.write_json(evidences.WEIGHTS, job.weights[candidate.weights].files)
        job.launcher.shell.journal = evidence.note_command
        servers = Servers(job.launcher, trial.plan, job.weights, self.deadline)
        run = Run(evidence, candidate, trial.plan, job.inputs.items, servers, lambda: _hopeless(evidence))
        with self.deadline.enforced():
            _collect(run)
        result = verdict.judge(evidence)
        evidence.write_json(verdict.FILE, result.to_json())
        evidence.write_text(page.FILE, page.page(evidence, result))
        evidence.seal(lambda digest: self.notebook.note(candidate, digest, result.passed))

    def conclude(self, night: Night) -> None:
        """A night that ran out of time has its report too, but stays unsealed, so that it can go on."""
        result = standings.of(night)
        night.write_json(earlier.RANKING, night_summary.to_json(night, result))
        night.write_text(page.FILE, night_page.page(night, result))

        def note_early_failures(digest: str) -> None:
            for arm in result.arms:
                left = arm.status in (standings.LOST, standings.FAILED)
                if left and not night.finalist(arm.name).has(SEAL):
                    self.notebook.note(night.arms[arm.name], digest, passed=False, stage=arm.stage)

        if result.is_finished:
            night.seal(note_early_failures)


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


def _pinned_now(job: Job) -> Side:
    """Someone may have rolled back while the gates ran."""
    baseline = job.launcher.baseline
    with contextlib.suppress(KilnError, OSError):
        current = ledger_file.read(job.ledger).channel(job.channel).pinned()
        if (current.image.digest, current.launch) != (baseline.digest, baseline.launch):
            file = current.bundle["file"] if current.bundle else None
            return Side(
                BASELINE, str(current.image), {} if current.record else None, current.launch, bundle=file
            )
    return baseline


def _restore(job: Job, down: bool) -> None:
    """`down` is false for a run that needs no server, even where production runs."""
    launcher = job.launcher
    launcher.shell.journal = None  # the evidence may be sealed by now, or its disk full
    if not launcher.stops_production:
        launcher.stop()
    elif down:
        side = _pinned_now(job)
        say(f"bringing back the pinned release, {side.short_digest}")
        launcher.restore(side)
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
        if job.deploy_lock:
            held.enter_context(lock.held(job.deploy_lock, lock.GATE))
        yield
