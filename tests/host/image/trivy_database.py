"""A small database in Trivy's schema 2, of advisories that are made up.

That is a bbolt file, which only Go has a library for. Here each bucket is one leaf page.
"""

import json
import struct

_PAGE = 4096
_LEAF, _META, _FREE_LIST = 0x02, 0x04, 0x10
_SOURCES = {
    "python": "pip::GitHub Security Advisory pip",
    "rust-crate": "cargo::GitHub Security Advisory Rust",
}


def write(folder, advisories):
    """Trivy has no place for an advisory that names a CPE, so give it only those of an ecosystem."""
    details = {each.id: json.dumps({"Severity": each.severity.upper()}) for each in advisories}
    buckets = {"vulnerability": details}
    for each in advisories:
        ecosystem, name = each.subject.split("/")
        affected = json.dumps({"PatchedVersions": [each.fixed], "VulnerableVersions": [f"< {each.fixed}"]})
        buckets.setdefault(_SOURCES[ecosystem], {}).setdefault(name, {})[each.id] = affected
    (folder / "db").mkdir(parents=True)
    (folder / "db/trivy.db").write_bytes(_bbolt(buckets))
    (folder / "db/metadata.json").write_text(json.dumps({"Version": 2}))
    return folder


def _bbolt(buckets):
    pages = [None, None, (_FREE_LIST, 0, b"")]

    def leaf(bucket):
        elements, data = b"", b""
        for number, (key, value) in enumerate(sorted(bucket.items())):
            is_bucket = isinstance(value, dict)
            stored = struct.pack("<QQ", leaf(value), 0) if is_bucket else value.encode()
            distance = 16 * (len(bucket) - number) + len(data)
            elements += struct.pack("<4I", is_bucket, distance, len(key), len(stored))
            data += key.encode() + stored
        pages.append((_LEAF, len(bucket), elements + data))
        return len(pages) - 1

    root = leaf(buckets)
    meta = struct.pack("<4I5Q", 0xED0CDAED, 2, _PAGE, 0, root, 0, 2, len(pages), 1)
    pages[:2] = [(_META, 0, meta + struct.pack("<Q", _fnv1a(meta)))] * 2
    return b"".join(
        struct.pack(f"<QHHI{_PAGE - 16}s", number, kind, count, 0, body)
        for number, (kind, count, body) in enumerate(pages)
    )


def _fnv1a(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value
