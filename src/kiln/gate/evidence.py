"""The evidence folder: raw files, then a list of their hashes whose own hash goes into the ledger."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.oci import digest_of
from kiln.formats.schema import Json
from kiln.formats.secrets import mask, mask_json
from kiln.gate import nesting
from kiln.gate.plan import plan_file
from kiln.gate.plan.model import GATES, Plan
from kiln.gate.side import BASELINE, CANDIDATE, Side
from kiln.release.weights.listing import Listing
from kiln.system import files

VERSION = 3
RUN = "run.json"
SEAL = "SHA256SUMS"
DONE = "step.json"
WEIGHTS = "weights.json"
FINALISTS = "arms"
_Kind = TypeVar("_Kind", bound="Records")
_Value = TypeVar("_Value")
# File managers and archivers leave these in any folder that a reviewer opens. No verdict reads them.
_LITTER = re.compile(
    r"__MACOSX/.*|(.*/)?(\._[^/]*|\.DS_Store|Thumbs\.db|[Dd]esktop\.ini|\.directory|[^/]*:Zone\.Identifier)"
)


class _FirstSide(TypedDict):
    role: str
    image: str
    record: Json | None
    launch: Json


class StoredSide(_FirstSide, total=False):
    """Versions 1 and 2 have none of these."""

    weights: str | None
    arm: str | None
    bundle: str | None


class _Run(TypedDict):
    channel: str
    gates: list[str]
    plan: Json
    control: StoredSide
    candidate: StoredSide


class _Step(TypedDict):
    role: str
    failure: str | None


class DoneStep(_Step, total=False):
    """Version 1 has none of these."""

    load_s: float | None  # None: the server was up
    work_s: float
    faults: list[str]
    matches: list[str]
    unseen: list[str]


def json_digest(value: Any) -> str:
    return digest_of(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class Folder:
    """Every file of the evidence is written here, with its secrets masked."""

    path: Path

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def text(self, name: str) -> str:
        if not (self.path / name).is_file():
            raise KilnError(f"{self.path / name} is missing from the evidence")
        return (self.path / name).read_text(encoding="utf-8", errors="replace")

    def json(self, name: str) -> Any:
        try:
            return nesting.loads(self.text(name))
        except ValueError as error:
            raise KilnError(f"{self.path / name} is damaged: {error}") from None

    def typed(self, name: str, hint: type[_Value]) -> _Value:
        return schema.typed(self.json(name), hint, str(self.path / name))

    def write_text(self, name: str, text: str) -> None:
        self._write(name, mask(text))

    def write_json(self, name: str, value: Any) -> None:
        self._write(name, json.dumps(mask_json(value), indent=1) + "\n")

    def note_command(self, entry: Json) -> None:
        with (self.path / "commands.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(mask_json(entry)) + "\n")

    def _write(self, name: str, text: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.write(self.path / name, text)


class Records(Folder):
    """A folder of steps, which is sealed when its run ends."""

    HEADER = RUN  # the file that says what the run measures

    def _header(self, newest: int, hint: type[_Value]) -> _Value:
        header, what = self.typed(self.HEADER, dict[str, Any]), str(self.path / self.HEADER)
        schema.check_version(header.get("version"), newest, what, "version")
        return schema.typed(header, hint, what)

    def steps_of(self, gate: str) -> list[str]:
        """The names of those that are done."""
        return sorted(f"{gate}/{done.parent.name}" for done in (self.path / gate).glob(f"*/{DONE}"))

    def step(self, name: str) -> DoneStep:
        return (self / name).typed(DONE, DoneStep)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Anyone can edit a raw file and make the hashes again. What a gate then trips on is that damage."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise KilnError(
                f"{self.path} is damaged: its files are not as a run leaves them ({error!r:.200}); "
                "restore the folder, or run `kiln gate` again"
            ) from None

    def seal(self, announce: Callable[[str], None]) -> None:
        """List every file as `sha256sum` would. The list's digest is announced first, so that
        a failure to announce it leaves a run that can be resumed, not one that must be repeated.
        """
        listing = "".join(f"{digest}  {name}\n" for name, digest in self._hashes().items())
        announce(digest_of(listing.encode()))
        self._write(SEAL, listing)

    def digest(self) -> str:
        return digest_of((self.path / SEAL).read_bytes())

    def verify(self) -> str:
        """The evidence's digest, once every file is seen to be as it was sealed."""
        if not self.has(SEAL):
            if self.has(self.HEADER):
                raise KilnError(
                    f"the run in {self.path} has not finished; run `kiln gate` again to resume it"
                )
            raise KilnError(f"{self.path} is not a gate's evidence: it has no {RUN}")
        sealed = {line[66:]: line[:64] for line in self.text(SEAL).splitlines()}
        sealed = {name: digest for name, digest in sealed.items() if not _LITTER.fullmatch(name)}
        found = self._hashes()
        for name in sorted(sealed | found):
            if sealed.get(name) != found.get(name):
                change = "added" if name not in sealed else "removed" if name not in found else "edited"
                raise KilnError(
                    f"{self.path / name} has been {change} since the gates ran; "
                    "restore the folder, or run `kiln gate` again"
                )
        return self.digest()

    def names(self) -> list[str]:
        found = (path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())
        return sorted(name for name in found if name != f".{SEAL}.partial" and not _LITTER.fullmatch(name))

    def _hashes(self) -> dict[str, str]:
        return {
            name: hashlib.sha256((self.path / name).read_bytes()).hexdigest()
            for name in self.names()
            if name != SEAL
        }


class Evidence(Records):
    """One candidate's way through the gates."""

    @cached_property
    def run(self) -> dict[str, Any]:
        """What was measured: channel, sides, plan, gates, the inputs' hashes and the hardware."""
        if not self.has(RUN):
            raise KilnError(f"{self.path} is not a gate's evidence: it has no {RUN}")
        run, what = self._header(VERSION, _Run), self.path / RUN
        if not (gates := run["gates"]) or gates != [gate for gate in GATES if gate in gates]:
            raise KilnError(
                f"{what} is malformed: its gates must be some of {', '.join(GATES)}, in that order"
            )
        return dict(run)

    @property
    def version(self) -> int:
        return int(self.run["version"])

    @cached_property
    def plan(self) -> Plan:
        return plan_file.from_evidence(self.run["plan"], self.version, str(self.path / RUN))

    @property
    def share(self) -> float:
        """The part of the gate's error rate that this run may spend. The finalists of one night divide it."""
        share = float(self.run.get("share", 1))
        if not 0 < share <= 1:
            raise KilnError(f"{self.path / RUN} is malformed: its share must be above 0 and at most 1")
        return share

    @property
    def baseline(self) -> Side:
        return Side.from_json(self.run[BASELINE])

    @property
    def candidate(self) -> Side:
        return Side.from_json(self.run[CANDIDATE])

    @property
    def weights(self) -> Listing | None:
        """The list of the candidate's weights."""
        return Listing.from_json(self.json(WEIGHTS), str(self.path / WEIGHTS)) if self.has(WEIGHTS) else None


def default_root(ledger: Path) -> Path:
    return ledger.parent / "evidence"


def all_under(root: Path) -> list[Evidence]:
    """Those of single runs, and of the finalists of runs with arms. `root` may be one such run."""
    patterns = (f"*/{RUN}", f"*/{FINALISTS}/*/{RUN}", f"{FINALISTS}/*/{RUN}")
    return [Evidence(path.parent) for pattern in patterns for path in sorted(root.glob(pattern))]


def find(digest: str, roots: Iterable[Path]) -> Evidence | None:
    sealed = (evidence for root in roots for evidence in all_under(root) if evidence.has(SEAL))
    return next((evidence for evidence in sealed if evidence.digest() == digest), None)


def begin(root: Path, run: Json) -> Evidence:
    stem = f"{run['channel']}-{Side.from_json(run[CANDIDATE]).short_digest}"
    return unfinished_or_new(Evidence, root / stem, {"version": VERSION, **run})


def unfinished_or_new(kind: type[_Kind], stem: Path, header: Json) -> _Kind:
    """The unfinished folder of this very run if there is one, or else a new one, STEM-NUMBER."""
    header = json.loads(json.dumps(mask_json(header)))
    endings = (path.name.removeprefix(f"{stem.name}-") for path in stem.parent.glob(f"{stem.name}-*"))
    numbers = sorted(int(ending) for ending in endings if ending.isdecimal())  # old ones may be gone
    for records in (kind(Path(f"{stem}-{number}")) for number in numbers):
        if records.has(kind.HEADER) and not records.has(SEAL) and records.json(kind.HEADER) == header:
            return records
    records = kind(Path(f"{stem}-{max(numbers, default=0) + 1}"))
    records.write_json(kind.HEADER, header)
    return records
