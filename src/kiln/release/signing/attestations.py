"""The SBOM and the provenance, in the two forms that other tools look for.

`cosign tree` and scanners list the artifacts that refer to an image. Admission policies want a signed
in-toto statement.
"""

import base64
from collections.abc import Iterator, Mapping

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor, Manifest, encode
from kiln.formats.schema import decode
from kiln.release.oci import attachments
from kiln.release.oci.image import Image
from kiln.release.signing import cosign

_PREDICATES = {
    attachments.SBOM: "https://spdx.dev/Document",
    attachments.PROVENANCE: "https://slsa.dev/provenance/v1",
}
_IN_TOTO = "application/vnd.in-toto+json"
_ENVELOPE = "application/vnd.dsse.envelope.v1+json"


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
        statement = {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": image.store.name, "digest": {"sha256": image.digest.partition(":")[2]}}],
            "predicateType": _PREDICATES[name],
            "predicate": document.get("predicate", {}) if name == attachments.PROVENANCE else document,
        }
        payload = encode(statement)
        # DSSE signs the payload together with its type, each after its length.
        message = b"DSSEv1 %d %b %d %b" % (len(_IN_TOTO), _IN_TOTO.encode(), len(payload), payload)
        text = base64.b64encode(payload).decode()
        if any(cosign.verifies(signer.public_key, message, each) for each in _signatures(image, text)):
            continue
        signatures = [{"keyid": "", "sig": signer.sign(message)}]
        envelope = encode({"payloadType": _IN_TOTO, "payload": text, "signatures": signatures})
        labels = {attachments.SIGNATURE: "", "predicateType": _PREDICATES[name]}
        yield Descriptor.of(_ENVELOPE, envelope, labels), envelope


def _signatures(image: Image, payload: str) -> Iterator[str]:
    """Those that the image has of this payload. An envelope that cannot be read counts as none."""
    for layer in image.attestations.layers if image.attestations else ():
        try:
            envelope = decode(image.store.document(layer), image.name)
            if envelope["payload"] == payload:
                yield from [str(each["sig"]) for each in envelope["signatures"]]
        except (KilnError, KeyError, TypeError):
            continue
