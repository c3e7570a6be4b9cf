"""Running crane, with a bound on silence, and reading what it says."""

import os
import re
import select
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.errors import KilnError
from kiln.release import programs
from kiln.release.oci.store import CHUNK, Chunks
from kiln.system.programs import PIPE, Finished, run, started
from kiln.system.text import printable

_ABSENT = ("MANIFEST_UNKNOWN", "BLOB_UNKNOWN", "NAME_UNKNOWN", "NOT_FOUND", "status code 404")
_DOWN = re.compile(
    r"connection refused|connection reset|no such host|no route to host|network is unreachable|i/o timeout"
    r"|handshake timeout|server misbehaving|: EOF|status code 50[234]|UNAVAILABLE"
)
_BY_NAME = "crane follows a {} to another private host only by name, never by IP address. {}"
_MENDS = {
    "realm host": _BY_NAME.format(
        "token realm", "Give the token service a DNS name in the registry's settings"
    ),
    "SSRF protection": _BY_NAME.format(
        "redirect", "Give that host a DNS name in the registry's settings, or turn its redirects off"
    ),
    "UNAUTHORIZED": "log in with `docker login {host}`",
    "DENIED": "log in with `docker login {host}` as a user who may do this",
    "status code 401": "log in with `docker login {host}`",
    "x509:": "name its CA's certificate in SSL_CERT_FILE",
    "HTTP response to HTTPS": "pass --plain-http if it is meant to have no TLS",
    "status code 500": "see the registry's log, and whether its disk is full",
    "UNKNOWN: unknown error": "see the registry's log, and whether its disk is full",
}
_TRACED = re.compile(
    r"--> (?P<method>[A-Z]+) (?P<url>\S+)|<-- (?P<status>\d+)|^Content-Length: (?P<size>\d+)", re.M
)
# An idle Go program still writes a few bytes, to wake itself.
_LEAST_PROGRESS = 4096
# A registry may check or move a blob after its last byte, and says nothing meanwhile.
_COMMIT_BYTES_PER_SECOND = 20 * 10**6
_SLOWEST_BYTES_PER_SECOND = 10**5


class DeniedError(KilnError):
    """The registry refused these credentials, or hides from them that a repository does not exist."""


class AbsentError(KilnError):
    """The registry has no such repository, manifest or blob."""


class UnreachableError(KilnError):
    """The registry is down, so nothing is known of what it holds."""


class SilentError(UnreachableError):
    """The registry hangs. Trying again would only wait as long again."""


@dataclass(frozen=True)
class Crane:
    repository: str
    insecure: bool
    environment: Mapping[str, str]
    patience: float  # seconds of silence to bear

    def ask(self, *words: str, doing: str) -> bytes:
        """What a quick command prints."""
        done = self._run(*words)
        if not done.ok:
            raise self._failure(done.stderr, doing)
        return done.stdout

    def layer_sizes(self, image: str) -> tuple[bool, dict[str, int]]:
        """Whether crane finds an image sound, and the size that the registry states for each layer.

        crane asks for every layer's headers, but shows them only in its trace.
        """
        done = self._run("validate", "--fast", "--verbose", "--remote", image)
        sizes, asked, found = {}, None, False
        for event in _TRACED.finditer(done.errors):
            if event["method"]:
                named = re.search(r"/blobs/(sha256:[0-9a-f]{64})$", event["url"])
                # A request that names no blob follows a redirect.
                asked, found = (named[1] if named else asked) if event["method"] == "HEAD" else None, False
            elif event["status"]:
                found = event["status"] == "200"
            elif asked and found:
                sizes[asked] = int(event["size"])
        return done.ok, sizes

    def download(self, blob: str, doing: str) -> Chunks:
        with tempfile.TemporaryFile() as log:
            with started(self._command("blob", blob), env=self.environment, stdout=PIPE, stderr=log) as crane:
                assert crane.stdout is not None
                yield from self._stream(crane.stdout.fileno())
                crane.wait()
            log.seek(0)
            stderr = log.read()
        # crane has passed on the bytes of a damaged blob, and Store.blob names what is wrong with them.
        if crane.returncode and b"error verifying" not in stderr:
            raise self._failure(stderr, doing)

    def push(self, layout: Path, target: str) -> None:
        """An upload may take hours, so it is bounded by how long crane sends nothing."""
        sizes = [path.stat().st_size for path in layout.glob("blobs/*/*")]
        patience = self.patience + max(sizes) // _COMMIT_BYTES_PER_SECOND
        with tempfile.TemporaryFile() as log:
            command = self._command("push", str(layout), target)
            with started(command, env=self.environment, stdout=PIPE, stderr=log) as crane:
                assert crane.stdout is not None
                ending = select.poll()
                ending.register(crane.stdout, select.POLLHUP)
                sent, since = 0, time.monotonic()
                if _written(crane.pid) is None:
                    patience += sum(sizes) // _SLOWEST_BYTES_PER_SECOND
                while not ending.poll(250) and crane.poll() is None:
                    if (now := _written(crane.pid) or 0) >= sent + _LEAST_PROGRESS:
                        sent, since = now, time.monotonic()
                    elif time.monotonic() - since > patience:
                        raise self._silence("took none of the upload for", patience)
                crane.wait()
            log.seek(0)
            if crane.returncode:
                raise self._failure(log.read(), "push")

    def _stream(self, pipe: int) -> Chunks:
        """Full chunks, for as long as bytes keep coming."""
        waiting, chunk = select.poll(), bytearray()
        waiting.register(pipe, select.POLLIN)
        while waiting.poll(self.patience * 1000):
            piece = os.read(pipe, CHUNK)
            chunk += piece
            if chunk and (len(chunk) >= CHUNK or not piece):
                yield bytes(chunk)
                chunk.clear()
            if not piece:
                return
        raise self._silence("gave no answer in", self.patience)

    def _command(self, *words: str) -> list[str]:
        return [str(programs.find("crane")), *words, *(["--insecure"] if self.insecure else [])]

    def _run(self, *words: str) -> Finished:
        done = run(self._command(*words), env=self.environment, timeout=self.patience)
        if done.status is None:
            raise self._silence("gave no answer in", self.patience)
        return done

    def _silence(self, fault: str, seconds: float) -> KilnError:
        return SilentError(
            f"{self.repository}: the registry {fault} {seconds:g} s; if it is only slow, "
            "raise KILN_REGISTRY_TIMEOUT"
        )

    def _failure(self, stderr: bytes, doing: str) -> KilnError:
        reason = printable(programs.complaint(stderr))
        mend = next((f"; {mend}" for sign, mend in _MENDS.items() if sign in reason), "")
        kind = KilnError
        if any(code in reason for code in _ABSENT):
            kind = AbsentError
        elif "UNAUTHORIZED" in reason or "DENIED" in reason:
            kind = DeniedError
        elif _DOWN.search(reason):
            kind = UnreachableError
        host = self.repository.partition("/")[0]
        return kind(f"{self.repository}: cannot {doing}: {reason}{mend.format(host=host)}")


def _written(pid: int) -> int | None:
    """The bytes that a process has written, to sockets too. None where the kernel does not say."""
    with suppress(OSError):
        if match := re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text()):
            return int(match[1])
    return None
