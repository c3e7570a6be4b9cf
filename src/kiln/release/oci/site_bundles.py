"""The whole bundles that a site with no registry keeps, in `bundles/` beside its ledger."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln.release.ledger import ledger_file
from kiln.release.ledger.admission import require_same_record
from kiln.release.ledger.entries import Entry
from kiln.release.oci import amending
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.release.oci.store import Chunks, MissingBlobError, Store
from kiln.release.verify import verify
from kiln.system.progress import note


class _Held(Store):
    """The blobs of every bundle that the site keeps, or has pinned."""

    def __init__(self, ledger: Path) -> None:
        self.name = f"the bundles of {ledger}"
        self._bundles = list(_bundles(ledger))

    def raw_blob(self, digest: str) -> Chunks:
        for each in self._bundles:
            with suppress(MissingBlobError):
                yield from each.raw_blob(digest)
                return
        raise MissingBlobError(self.name, digest)


def source_of(text: str, folder: Path = Path()) -> Reference | Path:
    """A bundle's file, or else an image in a registry."""
    return folder / text if os.path.isfile(folder / text) else Reference.parse(text)  # noqa: PTH113 (never raises)


def place(ledger: Path, digest: str) -> Path:
    return ledger.absolute().parent / "bundles" / f"{digest.removeprefix('sha256:')}.tar"


def _pinned(ledger: Path) -> list[Entry]:
    channels = ledger_file.read(ledger).channels.values()
    return [entry for channel in channels for entry in channel.releases if entry.bundle]


def _bundles(ledger: Path) -> Iterator[Bundle]:
    pinned = [Path(entry.bundle["file"]) for entry in _pinned(ledger) if entry.bundle]
    for path in dict.fromkeys([*sorted(place(ledger, "").parent.glob("*.tar")), *reversed(pinned)]):
        with suppress(KilnError, OSError):  # an old one may have been deleted
            yield Bundle(path)


def keep(source: Bundle, ledger: Path) -> Path:
    """Check every byte, and store the bundle whole. What it leaves out comes from the site's others."""
    source.complete_from(_Held(ledger))
    image, path = Image(source, source.digest), place(ledger, source.digest)
    for entry in _pinned(ledger):
        if entry.image.digest == image.digest:
            require_same_record(entry, image)  # or the copy that a channel relies on would be replaced
    note(f"verifying {source.name}, and keeping all of its image in {path}")
    verify(image)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (ignored := path.parent / ".gitignore").exists():  # the ledger's folder is usually in git
        ignored.write_text("*\n")
    amending.write_over(image, source.release(), path)
    return path


def whole(path: Path, ledger: Path) -> Path:
    """The bundle itself, unless it is partial."""
    source = Bundle(path)
    return keep(source, ledger) if source.omitted else path.absolute()


def find(file: str, digest: str, ledger: Path) -> Path:
    """The bundle that a line of the ledger names, or else the site's own copy of it."""
    for path in (Path(file), place(ledger, digest)):
        with suppress(KilnError, OSError):
            if (held := Bundle(path)).digest == digest and not held.omitted:
                return path
    raise KilnError(f"{file} no longer holds {digest}; `kiln import FILE` keeps a copy of its bundle")
