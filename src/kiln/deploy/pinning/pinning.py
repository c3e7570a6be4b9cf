"""Pinning a channel, and changing its settings. The registry is asked before the ledger is locked."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kiln.deploy import render
from kiln.deploy.pinning import carrying, pin_warnings
from kiln.errors import KilnError, UsageError
from kiln.formats.launch import Launch
from kiln.formats.schema import Json
from kiln.release.ledger import ledger_file, profile, site
from kiln.release.ledger.admission import admit, keep_pinned, require_same_signer
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry, PolicyEntry, SiteEntry, WeightsEntry, author, now
from kiln.release.oci import site_bundles
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference, check_channel
from kiln.release.scanning.policy import require_nothing_new, require_same_baseline
from kiln.release.verify import verify
from kiln.release.weights.listing import Listing
from kiln.system.progress import note

Approval = Callable[[Channel, Image], Json | None]
# The name on the node of an image that came in a bundle. Nothing is ever pulled from there.
BUNDLED = "localhost/kiln"


def pin(
    path: Path,
    name: str,
    reference: Reference | Path,
    *,
    reason: str = "",
    by: str | None = None,
    launch: Launch | None = None,
    plain_http: bool = False,
    approve: Approval | None = None,
    weights: Listing | None = None,
    keep_weights: bool = True,
    keep_settings: bool = False,
    inherits: bool = True,
) -> Entry:
    """Point a channel at an image or a bundle. `approve` may refuse it, or returns the evidence to store.

    The flags that clients depend on are carried over if it `inherits`, and with `keep_settings` the rest too.
    """
    by, seen = by or author(), ledger_file.read(path).get(check_channel(name))
    for warning in seen.warnings:
        note(f"warning: {warning}")
    # What cannot be rendered, such as --port=http, could be neither deployed nor rolled back to.
    render.rendered(render.Service(name, Reference(BUNDLED), launch or Launch()))
    reference = site_bundles.whole(reference, path) if isinstance(reference, Path) else reference
    image = (
        whole_bundle(reference) if isinstance(reference, Path) else Image.in_registry(reference, plain_http)
    )
    signer = admit(seen, image)
    require_nothing_new(seen, image, path, plain_http)
    if isinstance(reference, Reference):
        try:
            keep_pinned(image)
        except KilnError as error:
            raise KilnError(
                f"{error}. A pinned image must be tagged, or garbage collection may take it; "
                f"`kiln push {image.name} REPO` copies it to a repository of your own"
            ) from error
    with ledger_file.updating(path) as book:
        channel = book.get(name)
        require_same_signer(seen, channel)
        require_same_baseline(seen, channel)
        current, launch = channel.current, launch or Launch()
        # The settings of an image that kiln did not build would override a kiln image's profile.
        if current and keep_settings and not (image.record and not current.record):
            launch = replace(launch, args=current.launch.args, env=current.launch.env)
        launch = inherit(launch, current) if inherits else carrying.same_model(launch, current)
        kept = _weights_kept(current, launch) if keep_weights else None
        record = image.record
        entry = Entry(
            time=now(),
            action="pin",
            channel=name,
            by=by,
            reason=reason,
            image=image.reference or Reference(BUNDLED, image.digest),
            tag=reference.tag if isinstance(reference, Reference) and not reference.digest else None,
            bundle=_stored_in(reference, image) if isinstance(reference, Path) else None,
            launch=launch,
            record=image.record_digest,
            marlin=record["marlin"]["sha256"] if record else None,
            arm=record["arm"] if record else None,
            gpus=profile.gpus(record, launch),
            profile=profile.runtime_flags(record),
            signer=signer,
            evidence=approve(channel, image) if approve else None,
            weights=weights.digest if weights else kept,
        )
        known = channel.weights.get(weights.digest) if weights else None
        if weights and (known is None or (weights.has_sizes and not known.has_sizes)):
            book.add(WeightsEntry(entry.time, name, by, reason, weights))
        if current and _says_nothing_new(entry, current) and not channel.dispute:
            note(
                f"{name} is at this release already"
                + ("." if book.added else ", so the ledger is unchanged.")
            )
            return current
        if current and entry.release == current.release and not entry.evidence:
            entry = replace(entry, evidence=current.evidence)
        for remark in pin_warnings.on_pin(entry, seen, path):
            note(remark)
        return book.add(entry)


def _weights_kept(current: Entry | None, launch: Launch) -> str | None:
    """A list of weights belongs to its model and revision."""
    if current and (current.launch.model, current.launch.revision) == (launch.model, launch.revision):
        return current.weights
    return None


def whole_bundle(path: Path) -> Image:
    """The image in a bundle, with every byte checked."""
    bundle = Bundle(path)
    if bundle.omitted:
        raise KilnError(
            f"{path} holds only what {bundle.base} lacks, and with no registry a node needs all of an image; "
            f"`kiln import {path}` makes it whole"
        )
    note(f"verifying {path}")
    image = Image(bundle, bundle.digest)
    verify(image)
    return image


def _stored_in(path: Path, image: Image) -> dict[str, str]:
    assert image.manifest.config is not None
    return {"file": str(path.absolute()), "config": image.manifest.config.digest}


def set_policy(path: Path, name: str, demands: Json, *, reason: str = "", by: str | None = None) -> Channel:
    """Store these fields of its `Policy`, and keep the others."""
    by = by or author()
    with ledger_file.updating(path) as book:
        channel = book.get(name)
        policy = replace(channel.policy, **demands)
        changes = [key for key, value in vars(policy).items() if value != getattr(channel.policy, key)]
        if "signer" in demands and channel.policy_in_doubt and "signer" not in changes:
            changes.append("signer")
        if changes and not channel.history:
            note(f"{name} is a new channel in {path}")
        if changes:
            book.add(PolicyEntry(now(), name, by, reason, policy, changes=tuple(changes)))
    return book.get(name)


def set_site(path: Path, name: str, settings: Json, *, reason: str = "", by: str | None = None) -> Channel:
    """Store these settings, and keep the others. None unsets one."""
    site.check(settings)
    by = by or author()
    with ledger_file.updating(path) as book:
        channel = book.get(name)
        changes = {key: value for key, value in settings.items() if value != getattr(channel.site, key)}
        after = replace(channel.site, **changes)
        for key in after.misfits():
            mend = "" if key in settings else f"; add --unset {site.flag(key)[2:]}"
            raise UsageError(after.refusal(key) + mend)
        after.check_patch()
        if after.patch:  # now, and not in the hour of a rollback
            render.rendered(render.Service(name, Reference(BUNDLED), Launch(), site=after))
        if not channel.history:
            note(f"{name} is a new channel in {path}")
        if changes:
            book.add(SiteEntry(now(), name, by, reason, changes))
    return book.get(name)


def inherit(launch: Launch, current: Entry | None) -> Launch:
    """Keep the channel's model, and the flags that its clients depend on, unless `launch` has its own."""
    return carrying.same_clients(carrying.same_model(launch, current), current)


def _says_nothing_new(entry: Entry, current: Entry) -> bool:
    same = all(
        getattr(entry, key) == getattr(current, key)
        for key in ("image", "launch", "record", "signer", "weights", "profile", "bundle")
    )
    gpus = current.gpus or profile.implied_gpus(current.launch, has_record=current.record is not None)
    return same and entry.gpus == gpus and entry.evidence in (None, current.evidence)
