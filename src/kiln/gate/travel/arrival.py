"""`kiln pin --from`: taking over a release, and judging whether its evidence counts here."""

import os
from pathlib import Path

from kiln.deploy.pinning import carrying, pinning
from kiln.errors import KilnError, UsageError
from kiln.formats.oci import DIGEST, short
from kiln.formats.schema import Json
from kiln.gate.evidence import Evidence, default_root
from kiln.gate.judge import approval, verdict
from kiln.gate.run import hardware
from kiln.gate.travel.parcel import CARRIED, Parcel
from kiln.release.ledger import admission, ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.oci import site_bundles
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.system import files
from kiln.system.progress import note

ANY_HARDWARE = "any"


def pin_from(
    ledger: Path,
    name: str,
    origin: str,
    place: Reference | Path | None,
    *,
    reason: str,
    by: str | None,
    plain_http: bool,
) -> Entry:
    """`origin` is a channel, CHANNEL~N or a bundle. `place` is where this site has the image."""
    book = ledger_file.read(ledger)
    if os.path.isfile(origin) and origin not in book.channels:  # noqa: PTH113 (never raises)
        parcel = _unpack(Path(origin))
        release, vouched = parcel.release, _checked_evidence(parcel, default_root(ledger) / CARRIED)
        place = place or Path(origin)
    else:
        other, steps = ledger_file.split_steps(origin)
        channel = book.channel(other)
        if channel.dispute:
            raise KilnError(channel.dispute)
        release = channel.pinned(steps)
        parcel, vouched = Parcel(release, channel.listing(release)), release.evidence
        if place is None and release.bundle:
            place = site_bundles.find(release.bundle["file"], release.image.digest, ledger)

    def approve(locked: Channel, image: Image) -> Json | None:
        if image.digest != release.image.digest:
            raise KilnError(f"{origin} is at {release.image.digest}, and {image.name} is another image")
        admission.require_same_record(release, image)
        if vouched and (objection := _objection(locked, vouched)):
            note(f"warning: the evidence does not count for {name}, so this pin is ungated: {objection}")
            return None
        return {"from": release.channel, **vouched} if vouched else None

    current = book.get(name).current
    return pinning.pin(
        ledger,
        name,
        place or release.image,
        reason=reason,
        by=by,
        # The site's own port, certificate and names come before those of the release's first home.
        launch=carrying.without_client_flags(release.launch, current.launch) if current else release.launch,
        weights=parcel.weights,
        plain_http=plain_http,
        approve=approve,
    )


def _unpack(path: Path) -> Parcel:
    bundle = Bundle(path)
    if (packed := bundle.release()) is None:
        raise UsageError(
            f"{path} holds only an image; `kiln export CHANNEL FILE` adds that channel's settings"
        )
    parcel = Parcel.decode(packed, f"the release in {path}")
    if parcel.release.image.digest != bundle.digest:
        raise KilnError(f"{path} is damaged: the release that it carries is of another image")
    return parcel


def _checked_evidence(parcel: Parcel, root: Path) -> Json | None:
    """Keep the files, and work their verdict out again. The other ledger's word is not taken for it."""
    release, claimed = parcel.release, parcel.release.evidence
    if not (claimed and parcel.evidence):
        return None
    root.mkdir(parents=True, exist_ok=True)
    stated = str(claimed.get("evidence"))
    if not DIGEST.fullmatch(stated):
        raise KilnError("the release in the bundle names no evidence")
    with files.new_folder(root / short(stated), replace=True) as folder:
        for name, data in parcel.evidence.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        evidence, plain = Evidence(folder), carrying.without_client_flags
        with evidence.reading():
            if not (
                evidence.verify() == stated
                and evidence.candidate.may_be(release.image.digest, None, release.weights)
                and plain(evidence.candidate.launch) == plain(release.launch)
            ):
                raise KilnError("the evidence in the bundle is not that of the release which it carries")
            if not (result := verdict.judge(evidence)).passed:
                raise KilnError(f"the evidence in the bundle does not pass: {result.reason}")
            run = evidence.run
            return claimed | {
                "from": run["channel"],
                "gates": run["gates"],
                "hardware": hardware.gpus(run["hardware"]),
            }


def _objection(channel: Channel, evidence: Json) -> str | None:
    if missing := [gate for gate in approval.demanded(channel) if gate not in evidence.get("gates", ())]:
        return f"it lacks the demanded {', '.join(missing)}"
    own = [entry.evidence for entry in channel.releases if entry.evidence and "from" not in entry.evidence]
    ours = channel.policy.hardware or (own[-1].get("hardware") if own else None)
    if ours in (None, ANY_HARDWARE, theirs := evidence.get("hardware", "GPUs that the ledger does not name")):
        return None
    return (
        f"it was made on {theirs}, and {channel.name} has {ours}. "
        f"Gate the release here, or accept it with `kiln policy {channel.name} --hardware any`"
    )
