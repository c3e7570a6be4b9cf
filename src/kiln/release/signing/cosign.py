"""Signing and checking bytes with cosign. It reaches no registry and no transparency log."""

import base64
import getpass
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.oci import encode
from kiln.formats.schema import decode
from kiln.release import programs
from kiln.release.signing.keys import der
from kiln.system import files
from kiln.system.programs import Finished, run
from kiln.system.text import printable

_SECONDS = 180  # a key may be in a KMS
_SIGSTORE = "application/vnd.dev.sigstore"
# With these two in place of Sigstore's public ones, cosign has no service to call.
_NO_SERVICES = encode({"mediaType": f"{_SIGSTORE}.signingconfig.v0.2+json"})
_NO_AUTHORITIES = encode({"mediaType": f"{_SIGSTORE}.trustedroot+json;version=0.1"})
# The object identifiers, in DER, of the keys whose signatures cosign both makes and checks with SHA-256.
_P256, _RSA = bytes.fromhex("06082a8648ce3d030107"), bytes.fromhex("06092a864886f70d010101")


class Signer:
    """A private key: a file, or a URI that cosign knows. Its password is asked for once."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._environment = dict(os.environ)
        if "COSIGN_PASSWORD" not in os.environ and (key.startswith("env://") or Path(key).is_file()):
            self._environment["COSIGN_PASSWORD"] = _password(key)
        self.public_key = self._ask("public-key").output
        if not _is_usual(der(self.public_key)):
            raise KilnError(
                f"{key} is neither P-256 nor RSA, so `cosign verify` would reject its signature; "
                "`cosign generate-key-pair` makes a key that works"
            )

    def sign(self, data: bytes) -> str:
        """The signature, in base64."""
        with _folder(payload=data, services=_NO_SERVICES, authorities=_NO_AUTHORITIES) as folder:
            words = [f"--signing-config={folder}/services", f"--trusted-root={folder}/authorities"]
            self._ask("sign-blob", "--yes", *words, f"--bundle={folder}/bundle", f"{folder}/payload")
            bundle = decode((folder / "bundle").read_bytes(), "cosign's bundle")
        return str(bundle["messageSignature"]["signature"])

    def _ask(self, *words: str) -> Finished:
        done = _run([*words, f"--key={self._key}"], self._environment)
        if not done.ok:
            raise KilnError(printable(programs.complaint(done.stderr)))
        return done


def verifies(public_key: str, data: bytes, signature: str) -> bool:
    key = der(public_key)
    bundle = {
        "mediaType": f"{_SIGSTORE}.bundle.v0.3+json",
        "verificationMaterial": {"publicKey": {"hint": _sha256(key)}},
        "messageSignature": {
            "messageDigest": {"algorithm": "SHA2_256", "digest": _sha256(data)},
            "signature": signature,
        },
    }
    proof = encode(bundle) if _is_usual(key) else signature.encode(errors="replace")
    with _folder(payload=data, key=public_key.encode(), proof=proof, authorities=_NO_AUTHORITIES) as folder:
        words = ["verify-blob", f"--key={folder}/key", "--insecure-ignore-tlog", f"{folder}/payload"]
        if _is_usual(key):
            words += [f"--bundle={folder}/proof", f"--trusted-root={folder}/authorities"]
        else:  # signed by cosign 2, in a way that only these deprecated flags can check
            words += [f"--signature={folder}/proof", "--new-bundle-format=false"]
        return _run(words, None).ok


def _is_usual(key: bytes) -> bool:
    return _P256 in key or _RSA in key


def _run(words: list[str], environment: Mapping[str, str] | None) -> Finished:
    done = run([programs.find("cosign"), *words], env=environment, timeout=_SECONDS)
    # Neither says that a signature is wrong.
    if done.status is None or done.status < 0:
        raise KilnError(f"cosign {done.describe()}")
    if "unknown flag" in done.errors:
        raise KilnError(f"kiln needs cosign 3, and this one says: {programs.complaint(done.stderr)}")
    return done


def _password(key: str) -> str:
    try:
        return getpass.getpass(f"Password of {key}: ") if sys.stdin.isatty() else sys.stdin.read()
    except EOFError:
        return ""


def _sha256(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode()


@contextmanager
def _folder(**contents: bytes) -> Iterator[Path]:
    with files.scratch() as folder:
        for name, data in contents.items():
            (folder / name).write_bytes(data)
        yield folder
