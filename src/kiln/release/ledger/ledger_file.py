"""The ledger file: a header line, then one JSON object a line. docs/operate/ledger.md has the format."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import AnyEntry, line_of, parse_entry
from kiln.release.ledger.screening import Line, screened
from kiln.release.oci.names import check_channel
from kiln.system import files, textfile
from kiln.system.progress import note

VERSION = 3
_HEADER = "kiln_ledger"
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7}|\|{7})", re.MULTILINE)


@dataclass
class Ledger:
    path: Path
    channels: dict[str, Channel] = field(default_factory=dict)
    added: list[AnyEntry] = field(default_factory=list)
    version: int = 0  # the highest that a header gives
    _spellings: dict[str, str] = field(default_factory=dict)

    def get(self, name: str) -> Channel:
        """The channel, which is empty if the ledger has never named it."""
        if name not in self.channels and (twin := self._twin(name)):
            # Or a slip of the shift key would pin around the real channel and its policy.
            raise KilnError(f"{self.path} has a channel {twin}, and {name} is too like it to be another")
        return self.channels.get(name) or Channel(check_channel(name))

    def _twin(self, name: str) -> str | None:
        return self._spellings.get(_plain(name))

    def channel(self, name: str) -> Channel:
        """A channel that must exist. What a merge has left in doubt is said."""
        if check_channel(name) in self.channels:
            for warning in self.channels[name].warnings:
                note(f"warning: {warning}")
            return self.channels[name]
        if not self.path.exists():
            raise KilnError(f"there is no ledger at {self.path}; name yours with --ledger or KILN_LEDGER")
        near = difflib.get_close_matches(name, self.channels) or sorted(self.channels)[:10]
        raise KilnError(f"{self.path} has no channel {name}; it has {', '.join(near) or 'none'}")

    def add(self, entry: Line) -> Line:
        """Returns the line as it will be written."""
        channel = self.get(entry.channel)
        entry = replace(screened(entry, channel), after=channel.later_than(entry.time))
        self._apply(entry)
        self.added.append(entry)
        return entry

    def _apply(self, entry: AnyEntry) -> None:
        if entry.channel not in self.channels:
            # Two branches may each have begun one. That must not stop a rollback.
            if twin := self._twin(entry.channel):
                note(f"warning: {self.path} has both {twin} and {entry.channel}, which are separate channels")
            self.channels[entry.channel] = Channel(check_channel(entry.channel))
            self._spellings[_plain(entry.channel)] = entry.channel
        self.channels[entry.channel].apply(entry)


def _plain(channel: str) -> str:
    return re.sub(r"[._-]+", "-", channel.lower()).strip("-")


def read(path: Path) -> Ledger:
    """The ledger at `path`, which is empty if there is no such file. Readers need no lock."""
    return _parse(path, textfile.decode(_bytes(path), path))


@contextmanager
def updating(path: Path) -> Iterator[Ledger]:
    """Hold the ledger against other writers, and append what was added to it if no error is raised.

    Every channel's rollback waits for this lock, so ask no registry or runtime while holding it.
    """
    with files.replacing(path) as file:
        before = _bytes(path)
        text, encoding = textfile.decode(before, path), json.detect_encoding(before)
        ledger = _parse(path, text)
        yield ledger
        if not ledger.added:
            return
        documents = list(map(line_of, ledger.added))
        for document in documents:
            parse_entry(document)  # never write a line that would make the file unreadable
        lines = [json.dumps(document, ensure_ascii=False) for document in documents]
        if ledger.version < VERSION:
            lines.insert(0, json.dumps({_HEADER: VERSION}))
        if text and not text.endswith("\n"):
            lines.insert(0, "")
        written = textfile.to_text(before, path)
        newline = "\r\n" if "\r\n" in written else "\n"
        # Bytes that were not text on the command line come out as JSON's own escapes.
        file.write((written + "".join(line + newline for line in lines)).encode(encoding, "backslashreplace"))


def _bytes(path: Path) -> bytes:
    try:
        return textfile.read_bytes(path, textfile.RECORDS_LIMIT)
    except FileNotFoundError:
        return b""


def _parse(path: Path, text: str) -> Ledger:
    ledger = Ledger(path)
    # Not splitlines(), which also breaks at characters that a reason may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            if not ledger.version and _HEADER not in _parse_line(line):
                raise KilnError(f'this is not a kiln ledger, which starts with {{"{_HEADER}": {VERSION}}}')
            meaning = _meaning(number, line)
            if isinstance(meaning, int):  # merges and upgrades leave more than one header
                ledger.version = max(ledger.version, meaning)
            else:
                ledger._apply(meaning)
        except KilnError as error:
            raise KilnError(f"{path}, line {number}: {error}") from error
    return ledger


@lru_cache(maxsize=2**15)  # a writer reads the ledger before it takes the lock, and again after
def _meaning(number: int, line: str) -> AnyEntry | int:
    """An entry, or a header's version. `number` keeps two equal lines two entries."""
    document = _parse_line(line)
    if _HEADER in document:
        return schema.check_version(document[_HEADER], VERSION, "the ledger", "version")
    return parse_entry(document)


def _parse_line(line: str) -> dict[str, object]:
    if _CONFLICT.match(line):
        raise KilnError(
            "a merge-conflict mark; keep the lines of both sides, the newest last, and delete the marks"
        )
    try:
        document = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise KilnError(f"not valid JSON ({reason}); restore the line from git") from error
    if not isinstance(document, dict):
        raise KilnError("not a JSON object; restore the line from git")
    return document


def split_steps(text: str) -> tuple[str, int]:
    """The channel and the number of rollbacks that CHANNEL or CHANNEL~N names."""
    match = re.fullmatch(r"(.*)~([0-9]{1,9})", text)
    return (match[1], int(match[2])) if match else (text, 0)
