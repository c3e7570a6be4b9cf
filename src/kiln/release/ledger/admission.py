"""What an image must show before a channel is pinned to it, or rolled back to it."""

from kiln.errors import KilnError
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.oci.image import Image
from kiln.release.oci.names import keep_tag, pin_tag
from kiln.release.oci.registry import Registry
from kiln.release.signing import signatures
from kiln.system.progress import note


def keep(image: Image) -> None:
    """Tag an image, and each platform's manifest too: some collectors do not follow an index."""
    assert isinstance(image.store, Registry)
    for manifest in image.manifests:
        image.store.tag(manifest.digest, keep_tag(manifest.digest))


def keep_pinned(image: Image) -> None:
    assert isinstance(image.store, Registry)
    keep(image)
    try:
        for manifest in image.manifests:
            image.store.tag(manifest.digest, pin_tag(manifest.digest))
    except KilnError as error:  # an account that may only pull can still pin what kiln has pushed
        note(f"warning: {error}. Only the tag {keep_tag(image.digest)} keeps it, so expire no kiln-* tag")


def require_same_record(entry: Entry, image: Image) -> None:
    if entry.record and entry.record != image.record_digest:
        raise KilnError(
            f"{image.name}: its record was {entry.record} when it was pinned, and is now "
            f"{image.record_digest or 'missing'}; push or import the release again"
        )
    if entry.record and image.record and entry.marlin != image.record["marlin"]["sha256"]:
        raise KilnError(f"{image.name}: the ledger's Marlin hash {entry.marlin!r} is not the record's")


def admit(channel: Channel, image: Image) -> str | None:
    """Make sure that a node could pull the image, and that it is what the channel believes and demands."""
    if isinstance(image.store, Registry):
        image.store.require_blobs(image.manifest)
    if image.record is None:
        note(f"{image.name} has no record, so kiln cannot say what is in it.")
    earlier = [entry for entry in channel.releases if entry.image.digest == image.digest and entry.record]
    if earlier:
        require_same_record(earlier[-1], image)
    if channel.policy.signer is None:
        return None
    try:
        return signatures.require_signature(image, channel.policy.signer)
    except KilnError as error:
        raise KilnError(f"{error} (`kiln policy {channel.name}` shows and changes this demand)") from error


def require_same_signer(seen: Channel, channel: Channel) -> None:
    if channel.policy.signer != seen.policy.signer:
        raise KilnError(f"the signer of {channel.name} changed while the image was being checked; try again")
