"""Whether a run's evidence lets its candidate replace a channel's release."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.formats.secrets import MASK, mask_json
from kiln.gate import evidence as evidences
from kiln.gate.evidence import Evidence, json_digest
from kiln.gate.judge import attempts, verdict
from kiln.gate.judge.outcome import FAILED
from kiln.gate.plan.model import DEMANDED_BY_DEFAULT
from kiln.gate.run import hardware
from kiln.gate.side import Side
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import AnyEntry, Entry, GateEntry
from kiln.system.progress import say


def demanded(channel: Channel) -> tuple[str, ...]:
    return DEMANDED_BY_DEFAULT if channel.policy.gates is None else channel.policy.gates


def approve(evidence: Evidence, channel: Channel, digest: str, roots: Sequence[Path] = ()) -> dict[str, Any]:
    """What the ledger should store, if the evidence lets `digest` replace the channel's release.

    Other runs' evidence is looked for beside this, and in `roots`.
    """
    sealed, current, place = evidence.verify(), channel.pinned(), f"the evidence in {evidence.path}"
    again = f"run `kiln gate {channel.name}` again"
    if evidence.candidate.digest != digest:
        raise KilnError(f"{place} is for {evidence.candidate.digest}, not {digest}")
    if evidence.run["channel"] != channel.name:
        raise KilnError(f"{place} is for the channel {evidence.run['channel']}, not {channel.name}")
    if current.evidence and current.evidence.get("evidence") == sealed:
        return current.evidence  # promoted already: a script that is run twice changes nothing
    if evidence.baseline.digest != current.image.digest:
        raise KilnError(
            f"{place} was measured against {evidence.baseline.digest}, "
            f"but {channel.name} is now at {current.image.digest}; {again}"
        )
    if mask_json(evidence.baseline.launch.to_json()) != mask_json(current.launch.to_json()):
        raise KilnError(
            f"the model or arguments of {channel.name} have changed since {place} was made; {again}"
        )
    noted = [
        n for n, run in enumerate(channel.history) if isinstance(run, GateEntry) and run.evidence == sealed
    ]
    if not noted:
        raise KilnError(
            f"{place} is not what the ledger noted when the gates ran, so it has been edited; {again}"
        )
    result = verdict.judge(evidence)
    if failed := result.deciding:
        raise KilnError(f"{digest} failed the {failed.gate} gate ({failed.summary}); see {evidence.path}")
    gates = [outcome.gate for outcome in result.outcomes]
    before, since = channel.history[: noted[-1]], channel.history[noted[-1] + 1 :]
    began = evidence.run.get("releases")
    moves = channel.releases[began:] if began else [each for each in since if isinstance(each, Entry)]
    roots = [evidence.path.parent, *roots]
    problem = (
        _later_failure(evidence.candidate, since, roots)
        or _withdrawal(evidence, moves)
        or _other_weights(channel, began)
        or _unanswered_failure(evidence, before, roots)
        or _never_arrived(evidence)
    )
    if problem:
        raise KilnError(f"{problem}; {again}")
    if missing := [gate for gate in demanded(channel) if gate not in gates]:
        raise KilnError(f"{channel.name} demands {', '.join(missing)}, which {place} lacks; {again}")
    return {
        "evidence": sealed,
        "control": current.image.digest,
        "gates": gates,
        "hardware": hardware.gpus(evidence.run["hardware"]),
        "plan": json_digest(evidence.run["plan"]),
        **({"unseen": result.unseen} if result.unseen else {}),
    }


def _failures(candidate: Side, entries: Sequence[AnyEntry], roots: Sequence[Path]) -> list[GateEntry]:
    failed = (run for run in entries if isinstance(run, GateEntry) and not run.passed)
    same_image = (attempts.with_launch(run, roots) for run in failed if run.candidate == candidate.digest)
    return [run for run in same_image if candidate.may_be(run.candidate, run.launch, run.weights)]


def _later_failure(candidate: Side, since: Sequence[AnyEntry], roots: Sequence[Path]) -> str | None:
    """Whatever has passed after it: that run can promote by its own evidence, if it has the gates."""
    for run in _failures(candidate, since, roots):
        return f"{candidate.digest} has failed a later run of the gates, at {run.time}"
    return None


def _withdrawal(evidence: Evidence, moves: Sequence[Entry]) -> str | None:
    """A release that served and was then taken back has shown something that these gates did not."""
    candidate = evidence.candidate
    for entry, following in pairwise(moves):
        served = candidate.may_be(entry.image.digest, entry.launch, entry.weights)
        if served and following.release != entry.release:
            how = "rolled back" if following.action == "rollback" else "replaced"
            return f"{candidate.digest} was {how} at {following.time}, after the run in {evidence.path} began"
    return None


def _other_weights(channel: Channel, began: int | None) -> str | None:
    """A revision such as `main` keeps its name when its files change. `began` counts the releases then."""
    measured = next((entry.weights for entry in channel.releases[:began][-1:] if began), None)
    if measured and channel.pinned().weights not in (None, measured):
        return f"{channel.name} has been pinned with other weights since the run began"
    return None


def _unanswered_failure(evidence: Evidence, before: Sequence[AnyEntry], roots: Sequence[Path]) -> str | None:
    """A gate that has failed cannot be got round by a run that leaves it out."""
    candidate = evidence.candidate
    for run in _failures(candidate, before, roots):
        if run.stage or run.control != evidence.baseline.digest:
            continue
        earlier = evidences.find(run.evidence, roots)
        if earlier is None:
            say(f"warning: this candidate failed at {run.time}, and that run's evidence is not here")
            continue
        if set(earlier.run["gates"]) <= set(evidence.run["gates"]):
            continue
        earlier.verify()
        for outcome in verdict.judge(earlier).outcomes:
            if outcome.status == FAILED and outcome.gate not in evidence.run["gates"]:
                return (
                    f"{candidate.digest} failed the {outcome.gate} gate at {run.time}, "
                    f"and the run in {evidence.path} left that gate out"
                )
    return None


def _never_arrived(evidence: Evidence) -> str | None:
    ours, theirs = evidence.candidate.launch, evidence.baseline.launch
    if MASK in str(ours.to_json()):
        return "the candidate's --serve-args or --env held a key, which must not go into a ledger"
    if evidence.version > 1:
        return None  # a step is done only on a server that has shown its launch
    server = evidence.plan.server
    other_weights = (ours.model, ours.revision) != (theirs.model, theirs.revision)
    if server.runtime in ("docker", "podman"):
        unproven = other_weights and bool(server.model_volume)
    else:
        unproven = other_weights or bool(ours.env or theirs.env)
    if unproven:
        return f"{evidence.path} is of version 1, which cannot show that the weights or --env arrived"
    return None
