"""Checking an image from its bytes: every blob, the record, and the Marlin code."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from kiln.errors import KilnError
from kiln.formats.oci import Descriptor
from kiln.release import marlin
from kiln.release.oci import attachments
from kiln.release.oci.image import Image

# Hashing frees the interpreter lock. More threads than this would only compete for one disk or link.
_MOST_THREADS = 4


@dataclass(frozen=True)
class Verified:
    digest: str
    blobs: int
    bytes: int
    left_out: int  # blobs that a partial bundle does not hold
    has_record: bool
    marlin: str | None  # None if there is no record, or if the libraries are in layers left out


def verify(image: Image) -> Verified:
    """Raises one error that names every damaged or missing blob."""
    record = image.record
    blobs = [blob for blob in image.blobs.values() if image.store.can_read(blob.digest)]
    attached = list(image.attachments.values())
    unpacked: set[str] = set()
    stop = threading.Event()

    def fault_of(blob: Descriptor) -> str | None:
        try:
            if blob in attached:
                attachments.check(blob, image.store.document(blob), image.name)
                return None
            with closing(image.store.blob(blob)) as chunks:
                for _ in chunks:
                    if stop.is_set():
                        break
        except KilnError as error:
            return str(error)
        return None

    # The threads work up from the base layers while the search for Marlin works down from the top.
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        try:
            checks = pool.map(lambda blob: None if blob.digest in unpacked else fault_of(blob), blobs)
            faults: list[str | None] = []
            try:
                recomputed = marlin.recompute(image, record, unpacked.add) if record else None
            except KilnError as error:
                faults.append(str(error))
            faults += checks
        finally:
            stop.set()
    if named := list(dict.fromkeys(filter(None, faults))):
        raise KilnError("\n      ".join(named))
    size = sum(blob.size for blob in blobs)
    return Verified(
        image.digest, len(blobs), size, len(image.blobs) - len(blobs), record is not None, recomputed
    )
