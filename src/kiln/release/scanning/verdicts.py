"""An image's verdicts. Each is a signed attestation, so it goes wherever the release's signatures go."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

from kiln.errors import KilnError, UsageError
from kiln.release.ledger import entries
from kiln.release.oci import amending
from kiln.release.oci.image import Image
from kiln.release.scanning import openvex, packages
from kiln.release.scanning.openvex import Verdict
from kiln.release.signing import attestations, cosign
from kiln.release.signing.keys import fingerprint
from kiln.system import times
from kiln.system.progress import note


def _all(image: Image, key: str | None) -> Iterator[Verdict]:
    for layer in image.attestations.layers if image.attestations else ():
        if not layer.annotations.get("predicateType", "").startswith(openvex.PREDICATE):
            continue
        what = f"{image.name}: the attestation {layer.digest}"
        envelope = image.store.document(layer)
        try:
            found = list(openvex.verdicts(attestations.predicate(image, envelope, what), what))
            if key and not attestations.is_signed(envelope, key):
                raise KilnError(f"{what} is not signed by key {fingerprint(key)}")
        except KilnError as error:
            # Whoever can push can add to the list, and must not be able to stop every scan with that.
            note(f"warning: {error}, so its verdicts do not count")
            continue
        yield from found


def read(image: Image, key: str | None) -> list[Verdict]:
    """The latest verdict on each advisory and package, oldest first. With a `key`, only those it signed."""
    # Of two at one time, the one that leaves the finding open stands.
    ordered = sorted(_all(image, key), key=lambda verdict: (verdict.time, not verdict.excuses))
    latest = {(verdict.id.upper(), verdict.purl): verdict for verdict in ordered}
    return [verdict for verdict in dict.fromkeys(ordered) if verdict in latest.values()]


def purl(image: Image, wanted: str) -> str:
    """The one package that the user means. A verdict on Python's OpenSSL says nothing of a wheel's copy."""
    found = sorted({package.purl for package in packages.of(image).values() if package.is_named(wanted)})
    if not found:
        raise KilnError(f"{image.name} has no package {wanted}; `kiln scan` names each finding's")
    if len(found) > 1:
        listed = "".join(f"\n  --package '{each}'" for each in found)
        raise UsageError(f"{image.name} has {wanted} more than once; name each that you mean:{listed}")
    return found[0]


def carried(source: Image, image: Image, signer: cosign.Signer) -> list[Verdict]:
    """The signer's verdicts on another release, for packages that this one has unchanged and unjudged."""
    held = {package.purl for package in packages.of(image).values()}
    judged = {(verdict.id.upper(), verdict.purl) for verdict in read(image, signer.public_key)}
    kept = []
    for verdict in read(source, signer.public_key):
        if verdict.purl not in held:
            note(
                f"{verdict.id} is left behind: {image.name} does not hold {verdict.purl or 'the same image'}"
            )
        elif (verdict.id.upper(), verdict.purl) not in judged:
            kept.append(verdict)
    return kept


def record(image: Image, verdicts: Sequence[Verdict], signer: cosign.Signer) -> list[Verdict]:
    """Sign these, and attach them. They outrank all that the image has, whatever the clocks said."""
    after = [
        times.utc(times.parse(earlier.time, "", ahead=False) + timedelta(seconds=1))
        for earlier in read(image, signer.public_key)
    ]
    stamped = [replace(verdict, time=max([entries.now(), *after])) for verdict in verdicts]
    payload = attestations.statement(image, openvex.PREDICATE, openvex.document(image.digest, stamped))
    amending.attach(image, *attestations.envelope(payload, openvex.PREDICATE, signer))
    return stamped
