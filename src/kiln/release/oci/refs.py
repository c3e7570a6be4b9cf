"""What a REF on the command line means: a folder, a bundle, an image in a registry, or a channel."""

from contextlib import suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln.release.ledger import ledger_file as ledgers
from kiln.release.ledger.admission import require_same_record
from kiln.release.ledger.entries import Entry, Policy
from kiln.release.oci import site_bundles
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.layout import Layout
from kiln.release.oci.names import CHANNEL, Reference, names_a_registry
from kiln.release.oci.registry import Registry


class Pinned(Image):
    """An image that was named by its channel, and agrees with what the ledger says of it."""

    def __init__(self, entry: Entry, policy: Policy, ledger: Path, plain_http: bool) -> None:
        store = (
            Bundle(site_bundles.find(entry.bundle["file"], entry.image.digest, ledger))
            if entry.bundle
            else Registry(entry.image.repository, plain_http)
        )
        super().__init__(store, entry.image.digest)
        self.entry = entry
        self.policy = policy
        require_same_record(entry, self)


def resolve(text: str, *, ledger: Path, plain_http: bool = False) -> Image:
    path = Path(text)
    name, steps = ledgers.split_steps(text)
    as_channel = CHANNEL.fullmatch(name)
    on_disk = bool(text) and path.exists()
    if as_channel and on_disk and _is_channel(text, ledger):
        if path.is_file() or (path / "index.json").exists():
            raise KilnError(f"{text} is both a channel and a path; write {text}~0 or ./{text}")
    elif on_disk:
        store = Layout(path) if path.is_dir() else Bundle(path)
        return Image(store, store.digest)
    if as_channel:
        return _pinned(name, steps, ledger, plain_http)
    if names_a_registry(text) or "@" in text or ":" in text:
        return Image.in_registry(Reference.parse(text), plain_http)
    raise KilnError(f"{text!r} is not a folder, a bundle, a channel or REPO@sha256:DIGEST")


def _is_channel(name: str, ledger: Path) -> bool:
    # A broken ledger must not stop anyone from looking at a folder.
    with suppress(KilnError, OSError):
        return name in ledgers.read(ledger).channels
    return False


def _pinned(name: str, steps: int, ledger: Path, plain_http: bool) -> Pinned:
    book = ledgers.read(ledger)
    try:
        channel = book.channel(name)
    except KilnError as error:
        raise KilnError(f"there is no folder or bundle {name}, and {error}") from error
    return Pinned(channel.pinned(steps), channel.policy, ledger, plain_http)
