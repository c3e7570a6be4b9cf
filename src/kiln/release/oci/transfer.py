"""Putting an image into a registry, for `kiln push` and `kiln import`.

The record goes first, so an image that can be pulled or pinned has one. Signatures go last, since some
registries refuse one whose image they lack. A killed run can simply be repeated.
"""

import random
import secrets
import time
from collections.abc import Mapping

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor, Manifest
from kiln.release.ledger.admission import keep
from kiln.release.oci import attachments
from kiln.release.oci.crane import DeniedError, SilentError, UnreachableError
from kiln.release.oci.image import Image
from kiln.release.oci.names import attestation_tag, keep_tag, record_tag, signature_tag
from kiln.release.oci.registry import Registry
from kiln.release.oci.store import DamagedBlobError, MissingBlobError
from kiln.release.oci.upload import upload
from kiln.release.signing import attestations, cosign, signatures, signed_lists
from kiln.release.verify import verify
from kiln.system import text
from kiln.system.progress import note

_PAUSES = (0.3, 1.0)


class RecordConflictError(KilnError):
    """The registry describes this digest with another record."""


def send(image: Image, registry: Registry, *, tag: str = "", key: str | None = None) -> Image:
    """Verify an image, copy it, and return the copy. `key` signs it."""
    readable = _is_readable(registry, image)  # first, so that a wrong address shows at once
    note(f"verifying {image.name}")
    if not verify(image).has_record:
        note(f"{image.name} has no record, so only its blobs were checked")
    source = attachments.source(image.attachment(attachments.PROVENANCE), image.name)
    if any(isinstance(tree, dict) and tree.get("dirty") for tree in (source, source.get("flake"))):
        note(f"warning: {image.name} was built from a dirty tree, so no commit can rebuild it")
    if not readable and image.attached:
        # Some registries deny all reads of a repository that does not exist yet. A write creates it.
        upload(image, [image.attached], registry, keep_tag(image.attached.digest))
    size = text.size(sum(blob.size for blob in image.blobs.values()))
    note(f"uploading what {registry.name} lacks of {size}")
    try:
        copy = _write_patiently(image, registry)
    except DamagedBlobError as error:
        raise (_beyond_mending(error) if error.place == registry.name else error) from None
    _refer(image, copy, registry)
    if key:
        try:
            _sign(image, copy, registry, cosign.Signer(key))
        except KilnError as error:
            raise KilnError(f"{copy.name} is pushed but not signed: {error}") from error
    if tag:
        registry.tag(image.digest, tag)
    return Image(registry, image.digest) if key else copy


def _write_patiently(image: Image, registry: Registry) -> Image:
    """While another client uploads a blob that we share, a registry may briefly deny having it."""
    for pause in _PAUSES:
        try:
            return _write(image, registry)
        except (DamagedBlobError, DeniedError, RecordConflictError, SilentError):
            raise
        except KilnError as error:
            note(f"{error}; trying again")
            time.sleep(pause * random.uniform(0.5, 1.5))
    return _write(image, registry)


def _beyond_mending(error: DamagedBlobError) -> KilnError:
    """Distribution, which Harbor and GitLab run, answers 201 to a new upload and keeps the damaged file."""
    digits = error.digest.partition(":")[2]
    return KilnError(
        f"{error}. A registry keeps a blob that it has, whatever is uploaded, so no client can mend it. "
        f"Delete docker/registry/v2/blobs/sha256/{digits[:2]}/{digits} from the registry's storage, restart "
        "it if it caches, and run this command again"
    )


def _write(image: Image, registry: Registry) -> Image:
    if image.attached:
        _send_attachments(image, image.attached, registry)
    upload(image, image.manifests, registry, keep_tag(image.digest))
    for manifest in image.manifests:
        if manifest.config:
            try:
                registry.require_blobs(manifest)
            except MissingBlobError:
                _mend(image, manifest, registry)
                registry.require_blobs(manifest)
    for ours, tag in (
        (image.signatures, signature_tag(image.digest)),
        (image.attestations, attestation_tag(image.digest)),
    ):
        if ours:
            _add_signed(image, ours, {}, registry, tag)
    copy = Image(registry, image.digest)
    keep(copy)
    return copy


def _is_readable(registry: Registry, image: Image) -> bool:
    try:
        registry.manifest(image.digest)
    except DeniedError:
        return False
    return True


def _send_attachments(image: Image, ours: Manifest, registry: Registry) -> None:
    """The first push of a digest stands: ledgers and signatures may name its files already."""
    tag = record_tag(image.digest)
    present = registry.manifest(tag)
    if present is None:
        upload(image, [ours], registry, tag)
        # Another image may have brought one of these blobs, and it may have been damaged since.
        registry.require_blobs(ours)
        return
    theirs = attachments.listed(present, registry.name)
    if theirs.get(attachments.RECORD) != image.attachments.get(attachments.RECORD):
        raise RecordConflictError(
            f"{registry.name} holds a different record for {image.digest}, and a ledger may rely on it. "
            f"Use another repository, or delete the manifest {present.digest} if that record is wrong"
        )
    try:
        whole = _is_whole(present, registry)
    except attachments.MalformedError as error:
        note(f"{error}; replacing it")
        whole = False
    if not whole:
        _mend(image, ours, registry)
        registry.tag(ours.digest, tag)
    elif differing := [name for name, blob in image.attachments.items() if theirs.get(name) != blob]:
        note(f"{registry.name} has this image from another build, and keeps that {', '.join(differing)}")


def _refer(image: Image, copy: Image, registry: Registry) -> None:
    for manifest in attestations.referrers(copy):
        try:
            upload(image, [manifest], registry, keep_tag(manifest.digest))
        except UnreachableError:
            raise
        except KilnError as error:
            note(f"warning: `cosign tree` may not list {manifest.layers[0].media_type}: {error}")


def _sign(image: Image, copy: Image, registry: Registry, signer: cosign.Signer) -> None:
    """A key vouches only for the files that its holder has, and not for another build's."""
    ours = {name: blob for name, blob in image.attachments.items() if copy.attachments.get(name) == blob}
    add_items(image, dict(signatures.signed(copy, ours, signer)), registry, signature_tag(image.digest))
    add_items(image, dict(attestations.signed(copy, ours, signer)), registry, attestation_tag(image.digest))


def add_items(image: Image, items: Mapping[Descriptor, bytes], registry: Registry, tag: str) -> None:
    """Add new signatures or attestations to the list under `tag`."""
    manifest, config = signed_lists.listing(list(items))
    _add_signed(image, manifest, {item.digest: data for item, data in items.items()} | config, registry, tag)


def _add_signed(
    image: Image, items: Manifest, blobs: Mapping[str, bytes], registry: Registry, tag: str
) -> None:
    def send_list(manifest: Manifest, name: str, made: dict[str, bytes]) -> None:
        upload(image, [manifest], registry, name, {**blobs, **made})
        if name != tag and not _is_whole(manifest, registry):
            _mend(image, manifest, registry, {**blobs, **made})

    signed_lists.add(registry, tag, items, send_list)


def _is_whole(manifest: Manifest, registry: Registry) -> bool:
    """False if a blob is lost. One that is damaged is an error."""
    try:
        for blob in manifest.blobs:
            attachments.check(blob, registry.document(blob), registry.name)
    except MissingBlobError:
        return False
    return True


def _mend(image: Image, manifest: Manifest, registry: Registry, made: Mapping[str, bytes] = {}) -> None:
    """crane uploads nothing under a tag that is already right, so lost blobs need a new tag."""
    note(f"{registry.name} has lost blobs of {image.digest}; uploading them again")
    upload(image, [manifest], registry, f"{keep_tag(manifest.digest)}-mended-{secrets.token_hex(4)}", made)
