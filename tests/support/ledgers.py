"""Ledgers written without a registry."""

import hashlib
from dataclasses import replace

from kiln.formats.launch import Launch
from kiln.release.ledger import ledger_file
from kiln.release.ledger.entries import Entry
from kiln.release.oci.names import Reference

REPOSITORY = "registry.example.com/glm"


def digest(name):
    return f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"


def entry(name, action="pin", channel="prod", **changes):
    """An entry for the image that `name` stands for. Its arm is that name."""
    image, launch = Reference(REPOSITORY, digest(name)), Launch("zai-org/GLM-5.2", "r1")
    hashes = digest(f"record of {name}"), digest("marlin").removeprefix("sha256:")
    plain = Entry(
        "2026-01-02T03:04:05Z", channel, "ops@example.com", "", action, image, launch, *hashes, name
    )
    return replace(plain, **changes)


def write(path, *entries):
    with ledger_file.updating(path) as book:
        for item in entries:
            book.add(item)
    return path
