"""The spelling of digests, repositories, image references and channels."""

import ipaddress
import re
from dataclasses import dataclass

from kiln.errors import UsageError
from kiln.formats.oci import DIGEST

CHANNEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>(?P<host>{_HOST})/(?P<path>{_PART}(?:/{_PART})*))"
    r"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))?"
    rf"(?:@(?P<digest>{DIGEST.pattern}))?"
)


def check_channel(name: str) -> str:
    if not CHANNEL.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a channel name: use up to 63 letters, digits, dots, dashes and underscores"
        )
    return name


def names_a_registry(text: str) -> bool:
    """Docker's rule for telling a host from the first part of a path."""
    host, slash, _ = text.partition("/")
    return bool(slash and re.fullmatch(_HOST, host)) and (host == "localhost" or "." in host or ":" in host)


def is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname.strip("[]")).is_loopback
    except ValueError:
        return hostname == "localhost"


@dataclass(frozen=True)
class Reference:
    """An image in a registry. `digest` is empty until a tag has been resolved."""

    repository: str
    digest: str = ""
    tag: str = ""

    @staticmethod
    def parse(text: str) -> "Reference":
        reference = _parse(text)
        if not (reference.digest or reference.tag):
            raise UsageError(f"{text} names no image: add @sha256:DIGEST or :TAG")
        return reference

    @property
    def loaded_name(self) -> str:
        """Docker forgets the digest of an image that it loads from a file, so that one goes by a tag."""
        return f"{self.repository}:{keep_tag(self.digest)}"

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"


def parse_repository(text: str) -> tuple[str, str]:
    """Split a destination into its repository and its tag, which may be empty."""
    reference = _parse(text)
    if reference.digest:
        raise UsageError(f"{text} holds a digest; name the repository alone: {reference.repository}")
    return reference.repository, reference.tag


def _parse(text: str) -> Reference:
    match = _REFERENCE.fullmatch(text)
    if "://" in text:
        raise UsageError(f"{text!r} is a URL; leave out {text.partition('://')[0]}://")
    # Docker would assume Docker Hub. A mistyped folder or channel must never be sent there.
    if not names_a_registry(text):
        raise UsageError(f"{text!r} names no registry; write HOST/NAME, as in registry.example.com/glm")
    if not match and "@" in text and not DIGEST.fullmatch(text.partition("@")[2]):
        raise UsageError(f"{text!r} has a bad digest: it takes sha256: and 64 lower-case hex digits")
    if not match or not 2 <= len(match["path"]) <= 255:
        raise UsageError(f"{text!r} has a bad name: after the host come 2 to 255 lower-case characters")
    return Reference(match["repository"], match["digest"] or "", match["tag"] or "")


def keep_tag(digest: str) -> str:
    """The tag that holds a manifest against garbage collection. It never moves."""
    return f"kiln-{digest.removeprefix('sha256:')}"


def pin_tag(digest: str) -> str:
    """The tag of an image that a channel is or was pinned to. A retention rule can tell it from a push's."""
    return f"pinned-{digest.removeprefix('sha256:')}"


def record_tag(digest: str) -> str:
    return f"{digest.replace(':', '-')}.record"


def signature_tag(digest: str) -> str:
    """Where cosign, and the admission controllers built on it, look for signatures."""
    return f"{digest.replace(':', '-')}.sig"


def attestation_tag(digest: str) -> str:
    return f"{digest.replace(':', '-')}.att"
