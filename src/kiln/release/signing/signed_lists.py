"""An image's signatures, or its attestations, as cosign stores them: the layers of one tagged manifest.

A registry cannot change a tag only if nobody else has, and may forbid changing it at all. So each item
also has a tag of its own, which never moves. kiln reads both; cosign reads the shared tag.
"""

import random
import time
from collections.abc import Callable, Iterable, Sequence

from kiln.errors import KilnError
from kiln.formats.oci import CONFIG, Descriptor, Manifest, digest_of, encode, short
from kiln.release.oci.crane import UnreachableError
from kiln.release.oci.store import Store
from kiln.system.progress import note

# Uploads a manifest under a tag, given the blobs that were made for it.
Upload = Callable[[Manifest, str, dict[str, bytes]], None]

_MOST_ITEMS = 256
_MOST_WRITES = 10
_MOST_REFUSALS = 3


def read(store: Store, tag: str) -> Manifest | None:
    """Without the shared tag there is no list, so deleting that tag withdraws all of it."""
    shared = store.manifest(tag)
    if shared is None or shared.config is None:
        return shared
    items = _joined(shared.layers, _filed(store, tag))
    return Manifest.build(shared.config, items) if len(items) > len(set(shared.layers)) else shared


def add(store: Store, tag: str, arriving: Manifest, upload: Upload) -> None:
    """Add the items of a list. If they are all that there is, it is copied as it is."""
    items = arriving.layers
    for item in items:
        manifest, made = listing([item])
        upload(manifest, f"{tag}-{short(manifest.digest)}", made)
    refusals = 0
    # Whoever writes last looks again afterwards, and so sees every item that was filed before.
    for _ in range(_MOST_WRITES):
        shared, filed = store.manifest(tag), _filed(store, tag)
        held = shared.layers if shared else ()
        wanted = _joined(held, filed, items)
        if all(item in held for item in wanted):
            return
        manifest, made = (arriving, {}) if set(wanted) == set(items) else listing(wanted)
        try:
            upload(manifest, tag, made)
        except UnreachableError:
            raise
        except KilnError as error:
            refusals += 1
            if refusals < _MOST_REFUSALS:
                time.sleep(random.uniform(0.1, 0.5))
                continue
            if shared is None or not all(item in (*held, *filed) for item in items):
                raise
            note(
                f"warning: {error}. kiln finds what it added under other tags, but cosign and admission "
                f"policies read only {tag}; if tags are immutable, exempt *.sig and *.att, and repeat this"
            )
            return
    raise KilnError(f"{store.name}: others keep changing the tag {tag}; run the command again")


def listing(items: Sequence[Descriptor]) -> tuple[Manifest, dict[str, bytes]]:
    """A manifest of these items, and its config blob by digest."""
    rootfs = {"type": "layers", "diff_ids": [item.digest for item in items]}
    config = encode({"architecture": "", "os": "", "config": {}, "rootfs": rootfs})
    return Manifest.build(Descriptor.of(CONFIG, config), list(items)), {digest_of(config): config}


def _filed(store: Store, tag: str) -> list[Descriptor]:
    own = sorted(name for name in store.tags() if name.startswith(f"{tag}-"))[:_MOST_ITEMS]
    return [item for manifest in map(store.manifest, own) if manifest for item in manifest.layers]


def _joined(*lists: Iterable[Descriptor]) -> list[Descriptor]:
    return list(dict.fromkeys(item for items in lists for item in items))
