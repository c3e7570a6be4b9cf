"""Adding signatures and attestations to an image where it is stored. Its digest stays."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor, Manifest
from kiln.release.oci import bundle, transfer
from kiln.release.oci.bundle import Bundle
from kiln.release.oci.image import Image
from kiln.release.oci.names import attestation_tag, signature_tag
from kiln.release.oci.registry import Registry
from kiln.release.oci.store import Chunks, Store
from kiln.release.signing import signed_lists
from kiln.system import locks


def _items(store: Store, tag: str) -> tuple[Descriptor, ...]:
    return listed.layers if (listed := signed_lists.read(store, tag)) else ()


class _Amended(Store):
    """An image's store, as if the list under `tag` had these items too."""

    def __init__(self, store: Store, tag: str, items: Mapping[Descriptor, bytes]) -> None:
        self.name, self._store, self._tag = store.name, store, tag
        self._list, config = signed_lists.listing(list(dict.fromkeys([*_items(store, tag), *items])))
        self._blobs = config | {item.digest: data for item, data in items.items()}

    def manifest(self, reference: str) -> Manifest | None:
        return self._list if reference == self._tag else self._store.manifest(reference)

    def raw_blob(self, digest: str) -> Chunks:
        if digest in self._blobs:
            yield self._blobs[digest]
        else:
            yield from self._store.raw_blob(digest)


def _locked(path: Path) -> AbstractContextManager[int]:
    """For whoever reads a bundle in order to write it again."""
    path = path.resolve()
    return locks.held(path.with_name(f".{path.name}.lock"), f"writing {path}", timeout=None)


def write_over(image: Image, release: bytes | None, path: Path) -> None:
    """Write a bundle. What only the one that it replaces has, such as the site's own verdicts, is kept."""
    store = image.store
    with _locked(path):
        with suppress(KilnError, FileNotFoundError):  # a damaged copy is mended by replacing it
            held = Bundle(path)
            for tag in (signature_tag(image.digest), attestation_tag(image.digest)):
                if lacking := [item for item in _items(held, tag) if item not in _items(store, tag)]:
                    store = _Amended(store, tag, {item: held.document(item) for item in lacking})
            release = release or held.release()
        bundle.write(Image(store, image.digest), path, release=release)


def require_writable(image: Image) -> None:
    if isinstance(image.store, Bundle) and image.store.omitted:
        raise KilnError(f"{image.name} is a partial bundle; `kiln import` it, and name what that prints")
    if not isinstance(image.store, (Bundle, Registry)):
        raise KilnError(
            f"{image.name} is a build's result, which holds nothing signed; push or export it first"
        )


def attach(image: Image, item: Descriptor, data: bytes) -> None:
    require_writable(image)
    if isinstance(image.store, Registry):
        transfer.add_items(image, {item: data}, image.store, attestation_tag(image.digest))
        return
    with _locked(path := Path(image.store.name)):
        source = Bundle(path)
        amended = Image(_Amended(source, attestation_tag(image.digest), {item: data}), image.digest)
        bundle.write(amended, path, release=source.release())
