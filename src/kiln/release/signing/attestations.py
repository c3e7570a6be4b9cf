"""The SBOM and the provenance, in the two forms that other tools look for.

`cosign tree` and scanners list the artifacts that refer to an image. Admission policies want a signed
in-toto statement.
"""

import base64
from collections.abc import Iterator, Mapping
from typing import TypedDict

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor, Manifest, encode
from kiln.formats.schema import Json, decode, typed
from kiln.release.oci import attachments
from kiln.release.oci.image import Image
from kiln.release.signing import cosign

_PREDICATES = {
    attachments.SBOM: "https://spdx.dev/Document",
    attachments.PROVENANCE: "https://slsa.dev/provenance/v1",
}
_IN_TOTO = "application/vnd.in-toto+json"
_ENVELOPE = "application/vnd.dsse.envelope.v1+json"


class _Subject(TypedDict):
    digest: dict[str, str]


class _Statement(TypedDict):
    subject: list[_Subject]
    predicate: Json


def referrers(image: Image) -> list[Manifest]:
    """An artifact for each file. Their blobs are the attachments' own."""
    subject = image.top.descriptor.to_json()
    return [
        Manifest.build(attachments.EMPTY_CONFIG, [blob], artifactType=blob.media_type, subject=subject)
        for name, blob in image.attachments.items()
        if name in _PREDICATES
    ]


def signed(
    image: Image, covered: Mapping[str, Descriptor], signer: cosign.Signer
) -> Iterator[tuple[Descriptor, bytes]]:
    """An envelope for each of these attachments, unless the image has one by this key."""
    for name in sorted(covered.keys() & _PREDICATES.keys()):
        document = decode(image.store.document(covered[name]), f"{image.name}: {name}")
        said = document.get("predicate", {}) if name == attachments.PROVENANCE else document
        payload = statement(image, _PREDICATES[name], said)
        held = _signatures(image, payload)
        if not any(cosign.verifies(signer.public_key, _message(payload), each) for each in held):
            yield envelope(payload, _PREDICATES[name], signer)


def statement(image: Image, kind: str, said: Json) -> bytes:
    subject = {"name": image.store.name, "digest": {"sha256": image.digest.partition(":")[2]}}
    fields = {"subject": [subject], "predicateType": kind, "predicate": said}
    return encode({"_type": "https://in-toto.io/Statement/v1", **fields})


def _message(payload: bytes) -> bytes:
    """DSSE signs the payload together with its type, each after its length."""
    return b"DSSEv1 %d %b %d %b" % (len(_IN_TOTO), _IN_TOTO.encode(), len(payload), payload)


def envelope(payload: bytes, kind: str, signer: cosign.Signer) -> tuple[Descriptor, bytes]:
    signatures = [{"keyid": "", "sig": signer.sign(_message(payload))}]
    text = base64.b64encode(payload).decode()
    data = encode({"payloadType": _IN_TOTO, "payload": text, "signatures": signatures})
    return Descriptor.of(_ENVELOPE, data, {attachments.SIGNATURE: "", "predicateType": kind}), data


def _opened(data: bytes, what: str) -> tuple[bytes, list[str]]:
    """An envelope's payload and signatures."""
    try:
        fields = decode(data, what)
        return base64.b64decode(fields["payload"]), [str(each["sig"]) for each in fields["signatures"]]
    except (KeyError, TypeError, ValueError):
        raise KilnError(f"{what} is not a signed envelope") from None


def is_signed(data: bytes, key: str) -> bool:
    payload, signatures = _opened(data, "an attestation")
    return any(cosign.verifies(key, _message(payload), each) for each in signatures)


def predicate(image: Image, data: bytes, what: str) -> Json:
    """What an envelope says, once it is seen to be about this image. Its signature is not checked."""
    said = typed(decode(_opened(data, what)[0], what), _Statement, what)
    if all(f"sha256:{each['digest'].get('sha256')}" != image.digest for each in said["subject"]):
        raise KilnError(f"{what} is about another image")
    return said["predicate"]


def _signatures(image: Image, payload: bytes) -> Iterator[str]:
    """Those that the image has of this payload. An envelope that cannot be read counts as none."""
    for layer in image.attestations.layers if image.attestations else ():
        try:
            held, signatures = _opened(image.store.document(layer), image.name)
        except KilnError:
            continue
        if held == payload:
            yield from signatures
