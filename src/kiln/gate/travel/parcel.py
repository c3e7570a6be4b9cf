"""What a bundle carries of a channel's release, besides the image. See docs/operate/offline.md."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

import zstandard

from kiln.errors import KilnError
from kiln.formats import oci, schema
from kiln.formats.launch import NOT_TEXT
from kiln.formats.schema import Json
from kiln.gate import evidence as evidences
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry, parse_entry
from kiln.release.weights.listing import Listing
from kiln.system import text
from kiln.system.progress import note

SCHEMA = 1
CARRIED = "carried"  # the folder of evidence that was made elsewhere, among the site's own
_LARGEST = 2**29


class _Header(TypedDict):
    release: Json  # its line of the ledger
    weights: Json | None
    evidence: dict[str, int]  # the size of each file, in the order in which they follow


@dataclass(frozen=True)
class Parcel:
    release: Entry
    weights: Listing | None
    evidence: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def of(channel: Channel, release: Entry, root: Path) -> "Parcel":
        """`root` is where the channel's runs are kept."""
        parcel = Parcel(release, channel.listing(release))
        if not release.evidence:
            return parcel
        found = evidences.find(str(release.evidence.get("evidence")), [root, root / CARRIED])
        if found is None:
            note(f"warning: the release's evidence is not in {root} (--evidence), so it travels as ungated")
            return parcel
        found.verify()
        return replace(parcel, evidence={name: (found.path / name).read_bytes() for name in found.names()})

    def encode(self) -> bytes:
        # Who pinned it, why, and from which file, stay in the ledger that they were written for.
        line = replace(self.release, by="", reason="", bundle=None).to_json()
        sizes = {name: len(data) for name, data in self.evidence.items()}
        header = {
            "schema": SCHEMA,
            "release": line,
            "weights": self.weights and self.weights.files,
            "evidence": sizes,
        }
        plain = b"".join([json.dumps(header).encode(), b"\n", *self.evidence.values()])
        packed = zstandard.compress(plain, 9)
        if len(plain) > _LARGEST or len(packed) > oci.DOCUMENT_LIMIT:
            raise KilnError(
                f"the evidence, {text.size(len(plain))}, is more than a bundle carries; export the digest"
            )
        return packed

    @staticmethod
    def decode(packed: bytes, what: str) -> "Parcel":
        try:
            plain = zstandard.ZstdDecompressor().stream_reader(packed).read(_LARGEST + 1)
        except zstandard.ZstdError as error:
            raise KilnError(f"{what} is damaged: {error}") from None
        if len(plain) > _LARGEST:
            raise KilnError(f"{what} expands past the limit of {text.size(_LARGEST)}")
        at = plain.find(b"\n") + 1
        header = schema.typed(schema.versioned(plain[:at], what, SCHEMA), _Header, what)
        files = {}
        for name, size in header["evidence"].items():
            if size < 0 or NOT_TEXT.search(name) or {"", ".", ".."} & set(name.split("/")):
                raise KilnError(f"{what} is refused: {name!r} is not a file inside its evidence")
            files[name], at = plain[at : at + size], at + size
        release = parse_entry(header["release"])
        weights = Listing.from_json(header["weights"], what) if header["weights"] else None
        if (
            at != len(plain)
            or not isinstance(release, Entry)
            or release.weights != (weights and weights.digest)
        ):
            raise KilnError(f"{what} is damaged: its parts do not agree")
        return Parcel(release, weights, files)
