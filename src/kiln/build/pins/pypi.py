"""The files on a site's package indexes, by exact name, through pip's own connection.

`pip download` cannot do this job: it runs an sdist's build, and constraints and find-links steer it.
"""

import errno
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from kiln.build.pins.lockfile import Pin
from kiln.errors import KilnError
from kiln.system import programs

_SESSION = Path(__file__).with_name("pip_session.py")
_MEND = "check the network and pip's index-url, extra-index-url, proxy and cert settings (`pip config debug`)"


@dataclass(frozen=True)
class Settings:
    urls: list[str]  # index-url, then each extra-index-url, with any credentials that they hold
    proxy: str | None
    cert: str | None
    client_cert: str | None
    trusted_hosts: list[str]
    keyring: bool


@dataclass(frozen=True)
class Link:
    file: str
    url: str
    sha256: str | None
    uploaded: float | None
    yanked: bool


def redacted(text: str) -> str:
    """`text` without the user and password of any URL in it. A token may stand in either place."""
    return re.sub(r"(?<=://)[^\s/]+@", "", text)


class Indexes:
    """Asks pip_session.py, run by `python`. Each thread has a process of its own, until close()."""

    def __init__(self, python: Path) -> None:
        self._python = python
        self._thread = threading.local()
        self._running = ExitStack()

    def close(self) -> None:
        self._running.close()

    def _session(self) -> "subprocess.Popen[bytes]":
        session: subprocess.Popen[bytes] | None = getattr(self._thread, "session", None)
        if session is None or session.poll() is not None:
            command: programs.Command = [self._python, "-I", _SESSION, sys.prefix]
            started = programs.started(command, stdin=programs.PIPE, stdout=programs.PIPE)
            session = self._thread.session = self._running.enter_context(started)
        return session

    def _ask(self, failure: str, *question: str) -> Any:
        session, line = self._session(), b""
        assert session.stdin and session.stdout
        with suppress(BrokenPipeError):
            session.stdin.write(json.dumps(question).encode() + b"\n")
            session.stdin.flush()
            line = session.stdout.readline()
        reply = json.loads(line) if line else {"error": "pip stopped", "errno": None}
        if "answer" in reply:
            return reply["answer"]
        if reply["errno"] in (errno.ENOSPC, errno.EDQUOT):  # the disk's fault, not the network's
            raise OSError(reply["errno"], os.strerror(reply["errno"]))
        raise KilnError(redacted(f"{failure}: {reply['error']}\n{_MEND}"))

    @cached_property
    def settings(self) -> Settings:
        return Settings(**self._ask("pip's settings cannot be used", "settings"))

    def listing(self, index: str, name: str) -> list[Link]:
        url = f"{index.rstrip('/')}/{quote(canonicalize_name(name))}/"
        url += "index.html" if url.startswith("file:") else ""
        return [Link(**link) for link in self._ask(f"cannot reach the package index {index}", "listing", url)]

    def _everywhere(self, name: str) -> list[Link]:
        return [link for index in self.settings.urls for link in self.listing(index, name)]

    def locate(self, name: str, file: str, sha256: str = "") -> Link:
        """The first link with this file name, preferring one that also states this hash."""
        named: list[Link] = []
        problems = []
        for index in self.settings.urls:
            try:
                links = [link for link in self.listing(index, name) if link.file == file]
            except KilnError as error:
                problems.append(str(error))
                continue
            for link in links:
                if link.sha256 == sha256:
                    return link
            named += links
        if named:
            return named[0]
        unlisted = f"no package index lists it. If it is private, give pip the index that does\n{_MEND}"
        raise KilnError(f"{file}: {problems[0] if problems else unlisted}")

    def save(self, url: str, target: Path) -> None:
        saved = self._ask(f"{target.name}: the download failed", "download", url, str(target.parent))
        Path(saved).replace(target)

    def download(self, pin: Pin, target: Path) -> None:
        self.save(self.locate(pin.name, pin.file, pin.sha256).url, target)

    def newest(self, name: str) -> str:
        """The highest release with a wheel. A pre-release, a local build or a yanked file is none."""
        versions = []
        for link in self._everywhere(name):
            with suppress(InvalidWheelFilename):
                version = parse_wheel_filename(link.file)[1]
                versions += [] if version.is_prerelease or version.local or link.yanked else [version]
        if not versions:
            raise KilnError(f"no package index lists a release of {name}\n{_MEND}")
        return str(max(versions))

    def released(self, name: str, version: str) -> datetime | None:
        """When the last file of a release was uploaded, if an index says."""
        starts = f"{name}-{version}-", f"{name}-{version}.tar"
        links = [link for link in self._everywhere(name) if link.file.startswith(starts)]
        if not links:
            raise KilnError(f"the package index has no {name} {version}")
        times = [link.uploaded for link in links if link.uploaded]
        return datetime.fromtimestamp(max(times), timezone.utc) if times else None
