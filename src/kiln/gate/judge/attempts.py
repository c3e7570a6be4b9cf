"""The ledger's record of gate runs: noting one, and finding the one that `kiln promote` means."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.formats.oci import short
from kiln.gate import evidence as evidences
from kiln.gate.evidence import Evidence
from kiln.gate.side import Side
from kiln.release.ledger import ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry, GateEntry, author, now


@dataclass(frozen=True)
class Notebook:
    """Writes the outcomes of runs against one baseline into the ledger. No pin moves."""

    ledger: Path
    channel: str
    baseline: str  # its digest
    reason: str = ""
    by: str | None = None

    def note(self, candidate: Side, evidence: str, passed: bool, stage: str | None = None) -> None:
        by = self.by or author()
        with ledger_file.updating(self.ledger) as book:
            common = (now(), self.channel, by, self.reason)
            outcome = (candidate.digest, self.baseline, evidence, passed)
            launch, weights, arm = candidate.launch, candidate.weights, candidate.arm
            book.add(GateEntry(*common, *outcome, launch=launch, weights=weights, arm=arm, stage=stage))


@dataclass(frozen=True)
class Wanted:
    """What the user has said of a candidate. Arguments and variables are said whole, or not at all."""

    digest: str
    launch: Launch
    names_settings: bool = False
    weights: str | None = None
    is_whole: bool = False  # as an arm is: a model or revision of None is then no wildcard

    def fits(self, digest: str, launch: Launch | None, weights: str | None) -> bool:
        if launch is None:
            return digest == self.digest
        ours = self.launch
        if self.is_whole and launch != ours:
            return False
        said = ((self.digest, digest), (ours.model, launch.model), (ours.revision, launch.revision))
        return all(word in (None, fact) for word, fact in (*said, (self.weights, weights))) and (
            not self.names_settings or (ours.args, ours.env) == (launch.args, launch.env)
        )


def with_launch(run: GateEntry, roots: Sequence[Path]) -> GateEntry:
    """A line from before version 3 of the ledger takes its settings from its evidence, if that is here."""
    if run.launch is None and (evidence := evidences.find(run.evidence, roots)):
        with contextlib.suppress(KilnError):
            return replace(run, launch=evidence.candidate.launch)
    return run


def latest(roots: Sequence[Path], channel: Channel, wanted: Wanted) -> Evidence:
    """The evidence of the latest run on the candidate, so an old pass never outweighs a new failure."""
    tried = [
        (with_launch(run, roots), then) for run, then in _runs(channel) if run.candidate == wanted.digest
    ]
    fitting = [(run, then) for run, then in tried if wanted.fits(run.candidate, run.launch, run.weights)]
    if not fitting:
        others = (
            f" with these settings, but only with:{_listed([run for run, _ in tried])}\n" if tried else "; "
        )
        command = ["kiln", "gate", channel.name, f"REPO@{wanted.digest}", *wanted.launch.as_options()]
        raise KilnError(
            f"{wanted.digest} has not been through the gates of {channel.name}{others}"
            f"run `{shlex.join(command)}`"
        )
    # Runs against a release that has since gone cannot promote, so they make nothing ambiguous.
    against = _baseline(channel.pinned())
    against = against if any(then == against for _, then in fitting) else fitting[-1][1]
    runs = [run for run, then in fitting if then == against]
    if len(_last_of_each(runs)) > 1:
        raise KilnError(
            f"{short(wanted.digest)} has been gated as several candidates; "
            f"add the options of the one that you mean:{_listed(runs)}"
        )
    last = runs[-1]
    if last.stage:
        raise KilnError(
            f"{wanted.digest} failed at the stage {last.stage}, as the arm {last.arm}, at {last.time}"
        )
    if evidence := evidences.find(last.evidence, roots):
        return evidence
    raise KilnError(
        f"no folder in {roots[0]} is the evidence that the ledger names for the run of {last.time} "
        f"({last.evidence}): it has been edited, or lies elsewhere (--evidence FOLDER)"
    )


def _baseline(entry: Entry) -> object:
    return entry.image.digest, entry.launch


def _runs(channel: Channel) -> list[tuple[GateEntry, object]]:
    """Each run, with what was pinned when it ended."""
    found: list[tuple[GateEntry, object]] = []
    pinned = None
    for line in channel.history:
        if isinstance(line, Entry):
            pinned = _baseline(line)
        elif isinstance(line, GateEntry):
            found.append((line, pinned))
    return found


def _last_of_each(runs: Sequence[GateEntry]) -> list[GateEntry]:
    last: list[GateEntry] = []
    for run in runs:
        if run.launch:
            same = ((run.launch, run.weights), (run.launch, None))
            last = [*(each for each in last if (each.launch, each.weights) not in same), run]
    return last


def _listed(runs: Sequence[GateEntry]) -> str:
    last, lines = _last_of_each(runs), []
    for run in last:
        launch = run.launch or Launch()
        options = launch.as_options() + ([] if launch.args or launch.env else ["--serve-args="])
        if sum(each.launch == launch for each in last) > 1:
            options.append(f"--weights={run.weights}")
        lines.append(f"\n  {'passed' if run.passed else 'failed'} at {run.time}:  {shlex.join(options)}")
    return "".join(lines)
