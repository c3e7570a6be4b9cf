"""A signer's public key, as a file holds it and as the ledger names it."""

import base64
import binascii
import re
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.oci import digest_of
from kiln.system import textfile

_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----([A-Za-z0-9+/=\s]+)-----END PUBLIC KEY-----")


def der(public_key: str) -> bytes:
    match = _PEM.search(public_key)
    try:
        found = base64.b64decode(match[1]) if match else b""
    except binascii.Error:
        found = b""
    if not found:
        raise KilnError("the signer's public key is damaged")
    return found


def read_public_key(path: Path) -> str:
    """The key as PEM, with one kind of line ending. A private key must never reach a ledger."""
    found = _PEM.findall(textfile.to_text(textfile.read_bytes(path), path, "surrogateescape"))
    if not found:
        raise KilnError(f"{path} is not a public key; give the cosign.pub of `cosign generate-key-pair`")
    if len({"".join(each.split()) for each in found}) > 1:
        raise KilnError(f"{path} holds {len(found)} keys, and kiln checks one; give a file with only that")
    key = "\n".join(["-----BEGIN PUBLIC KEY-----", *found[0].split(), "-----END PUBLIC KEY-----", ""])
    if not _is_whole(der(key)):  # a channel that demanded it could admit no release
        raise KilnError(f"the key in {path} is cut short or damaged; copy it again")
    return key


def _is_whole(key: bytes) -> bool:
    """Whether a DER sequence has the length that it states."""
    first = int.from_bytes(key[1:2], "big")
    more = max(first - 0x80, 0)
    return key[0] == 0x30 and len(key) == 2 + more + (int.from_bytes(key[2 : 2 + more], "big") or first)


def fingerprint(key: str) -> str:
    return digest_of(der(key))
