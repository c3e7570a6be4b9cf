"""Pinning a candidate on its evidence, exactly as it was measured."""

import shlex
from dataclasses import replace
from pathlib import Path

from kiln.deploy.pinning import carrying, pinning
from kiln.errors import KilnError
from kiln.gate import night as nights
from kiln.gate.evidence import RUN, Evidence, default_root
from kiln.gate.judge import approval, attempts, standings
from kiln.gate.judge.attempts import Wanted
from kiln.gate.side import Side
from kiln.release.ledger import ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.oci import site_bundles
from kiln.release.oci.names import Reference


def promote(
    ledger: Path,
    name: str,
    wanted: Wanted | str,
    source: Reference | Path | None,
    *,
    folder: Path,
    plain_http: bool,
    reason: str,
    by: str | None,
) -> Entry:
    """`wanted` describes the candidate, or names its arm. `folder` holds one run, or many.

    With no `source`, the image is taken from where the gates took it.
    """
    channel = ledger_file.read(ledger).channel(name)
    roots = [folder, *[folder.parent] * nights.Night(folder).has(nights.Night.HEADER), default_root(ledger)]
    if isinstance(wanted, str):
        side = _arm(folder, channel, wanted)
        wanted = Wanted(side.digest, side.launch, weights=side.weights, is_whole=True)
    elif wanted.names_settings:  # as the gate did
        wanted = replace(wanted, launch=carrying.same_clients(wanted.launch, channel.current))
    evidence = Evidence(folder) if Evidence(folder).has(RUN) else attempts.latest(roots, channel, wanted)
    evidence.verify()
    with evidence.reading():
        side, weights = evidence.candidate, evidence.weights
    if side.digest == wanted.digest and not wanted.fits(side.digest, side.launch, side.weights):
        options = shlex.join(side.launch.as_options())
        raise KilnError(f"the evidence in {evidence.path} is for other settings: {options}")
    if source is None or (isinstance(source, Reference) and source.repository == pinning.BUNDLED):
        source = (
            site_bundles.find(side.bundle, side.digest, ledger)
            if side.bundle
            else Reference.parse(side.image)
        )
    return pinning.pin(
        ledger,
        name,
        source,
        reason=reason,
        by=by,
        launch=side.launch,
        inherits=False,
        weights=weights,
        plain_http=plain_http,
        # Called under the ledger's lock, so the baseline cannot move between this check and the pin.
        approve=lambda locked, image: approval.approve(evidence, locked, image.digest, roots),
    )


def _arm(folder: Path, channel: Channel, arm: str) -> Side:
    """The candidate of this name, which must have been through the gates."""
    if Evidence(folder).has(RUN) and Evidence(folder).candidate.arm == arm:
        return Evidence(folder).candidate
    held = [night for night in nights.all_under(folder) if night.run["channel"] == channel.name]
    named = [night for night in held if arm in night.arms]
    if not named:
        known = f"the latest has {', '.join(held[-1].arms)}" if held else "--evidence names another folder"
        raise KilnError(f"no run of {channel.name} in {folder} has an arm {arm}; {known}")
    now = channel.pinned()
    named = [
        each for each in named if each.baseline.may_be(now.image.digest, now.launch, now.weights)
    ] or named[-1:]
    last, side = named[-1], named[-1].arms[arm]
    if any(not night.arms[arm].may_equal(side) for night in named):
        listed = "".join(
            f"\n  --evidence {shlex.quote(str(night.path))}:  {night.arms[arm].describe()}" for night in named
        )
        raise KilnError(f"{arm} has been the name of several candidates; add the run that you mean:{listed}")
    if not any(side.may_be(run.candidate, run.launch, run.weights) for run in channel.gate_runs):
        [standing] = [each for each in standings.of(last).arms if each.name == arm]
        raise KilnError(
            f"the arm {arm} has not been through the gates: {standing.reason}. "
            f"`kiln gate {channel.name} --plan FILE --arm {arm}` gates it alone"
        )
    return side
