"""An image's signatures, in the tagged format that cosign, Harbor and admission policies all read.

Garbage collection spares a tagged manifest, and a bundle can carry it.
"""

from collections.abc import Iterator, Mapping

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor, digest_of, encode
from kiln.formats.schema import Json, decode
from kiln.release.oci import attachments
from kiln.release.oci.image import Image
from kiln.release.signing import cosign
from kiln.release.signing.keys import fingerprint
from kiln.system.progress import note
from kiln.system.text import printable

_PAYLOAD = "application/vnd.dev.cosign.simplesigning.v1+json"


def signed(
    image: Image, covered: Mapping[str, Descriptor], signer: cosign.Signer
) -> Iterator[tuple[Descriptor, bytes]]:
    """A signature of the image together with these attachments, unless it has one by this key."""
    critical = {
        "identity": {"docker-reference": image.store.name},
        "image": {"docker-manifest-digest": image.digest},
        "type": "cosign container image signature",
    }
    claim = {f"kiln.{name}": blob.digest for name, blob in covered.items()}
    payload = encode({"critical": critical, "optional": claim or None})
    for layer in image.signatures.layers if image.signatures else ():
        if layer.digest == digest_of(payload) and _is_by(signer.public_key, layer, payload):
            yield layer, payload  # so that it is sent again if the registry has lost it
            return
    yield Descriptor.of(_PAYLOAD, payload, {attachments.SIGNATURE: signer.sign(payload)}), payload


def require_signature(image: Image, key: str) -> str:
    """Make sure that `key` signed this image, and not with another record. Returns its fingerprint."""
    signer = fingerprint(key)
    if image.signatures is None:
        raise KilnError(f"{image.name} is not signed, and key {signer} must sign it: see `kiln push --sign`")
    claims = [claim for layer in image.signatures.layers if (claim := _claim(image, layer, key)) is not None]
    if not claims:
        raise KilnError(f"{image.name} has a wrong signature: none is by key {signer} for this digest")
    # A bare `cosign sign` names no record. It must not excuse one that differs from a signed record.
    named = f"kiln.{attachments.RECORD}"
    records = {str(claim[named]) for claim in claims if named in claim}
    if records and image.record_digest not in records:
        raise KilnError(
            f"{image.name} has a wrong signature: key {signer} signed record {printable(min(records))}, "
            f"but the record here is {image.record_digest or 'missing'}"
        )
    for name, blob in image.attachments.items():
        if all(claim.get(f"kiln.{name}") != blob.digest for claim in claims):
            note(f"{image.name}: the signature does not cover this copy of {name}")
    return signer


def _claim(image: Image, layer: Descriptor, key: str) -> Json | None:
    """What one signature says about the attachments, or None if it is not this key's for this image."""
    payload = image.store.document(layer)
    if not _is_by(key, layer, payload):
        return None
    document = decode(payload, f"{image.name}: a signed payload")
    try:
        digest = document["critical"]["image"]["docker-manifest-digest"]
    except (KeyError, TypeError):
        return None
    claim = document.get("optional")
    return (claim if isinstance(claim, dict) else {}) if digest == image.digest else None


def _is_by(key: str, layer: Descriptor, payload: bytes) -> bool:
    return cosign.verifies(key, payload, layer.annotations.get(attachments.SIGNATURE, ""))
