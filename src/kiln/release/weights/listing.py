"""The list of a checkpoint's files: made from a folder, read from a file, and held against what is there."""

import hashlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.launch import NOT_TEXT
from kiln.formats.schema import Json
from kiln.release.weights import survey
from kiln.system import text, textfile
from kiln.system.progress import note

SCHEMA = 1
_LARGEST_LIST = 16 * 2**20
_REPORT_SECONDS = 10
_HASH = "[0-9a-fA-F]{64}"
_LINES = (
    re.compile(rf"(?P<escaped>\\?)(?P<hash>{_HASH})(?: [ *]?|\t)(?P<name>.+)"),
    re.compile(rf"(?P<escaped>\\?)SHA256 \((?P<name>.+)\) = (?P<hash>{_HASH})"),
)
_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
# A file of these kinds changes what is served by being there. A README does not.
_LOADED = (".safetensors", ".bin", ".pt", ".gguf", ".json", ".jinja", ".py", ".model", ".tiktoken")


class _Hashed(TypedDict):
    sha256: str


class File(_Hashed, total=False):
    """`sha256sum` writes only the hash. The rest makes a check take seconds."""

    size: int
    sample: str


@dataclass(frozen=True)
class Listing:
    files: dict[str, File]

    @staticmethod
    def from_json(files: object, what: str) -> "Listing":
        listed = schema.typed(files, dict[str, File], what, closed=True)
        for name, file in listed.items():
            if NOT_TEXT.search(name) or {"", ".", ".."} & set(name.split("/")):
                raise KilnError(
                    f"{what} names {name!r}; names must be text, and start from the model's folder"
                )
            if not re.fullmatch("[0-9a-f]{64}", file["sha256"]):
                raise KilnError(f"{what} gives {name!r} a hash that is not SHA-256")
        if not listed:
            raise KilnError(f"{what} has no files")
        return Listing(dict(sorted(listed.items())))

    def text(self) -> str:
        """As `sha256sum` writes it."""
        lines = []
        for name, file in self.files.items():
            escaped = name.translate(str.maketrans(_ESCAPES))
            lines.append(("\\" if escaped != name else "") + f"{file['sha256']}  {escaped}\n")
        return "".join(lines)

    @property
    def digest(self) -> str:
        return f"sha256:{hashlib.sha256(self.text().encode()).hexdigest()}"

    @property
    def has_sizes(self) -> bool:
        return all("sample" in file for file in self.files.values())

    def to_json(self) -> Json:
        return {"schema": SCHEMA, "digest": self.digest, "files": self.files}

    def spot_checks(self) -> list[str]:
        """With no samples to compare, one shard is read whole, to tell this checkpoint from its siblings."""
        shards = [name for name in self.files if name.endswith((".safetensors", ".gguf", ".bin", ".pt"))]
        return [] if self.has_sizes else shards[len(shards) // 2 :][:1]

    def differences(self, found: dict[str, dict[str, Any]]) -> list[str]:
        """How a survey of a folder differs from this list."""
        faults = [
            f"{name} {fault}" for name, file in self.files.items() if (fault := _fault(file, found.get(name)))
        ]
        return faults + [
            f"{name} is not in the list"
            for name in found
            if name not in self.files and name.endswith(_LOADED)
        ]


def _fault(listed: File, found: dict[str, Any] | None) -> str | None:
    if found is None:
        return "is missing"
    if "fault" in found:
        return str(found["fault"])
    if listed.get("size", found["size"]) != found["size"]:
        return f"has {found['size']} bytes, not {listed['size']}"
    differs = any(listed.get(key, found[key]) != found[key] for key in ("sha256", "sample") if key in found)
    return "has other contents" if differs else None


def summary(faults: list[str], most: int = 5) -> str:
    return "; ".join(faults[:most]) + (f"; and {len(faults) - most} more" if len(faults) > most else "")


def of_folder(folder: Path, output: os.stat_result | None = None) -> Listing:
    """Read every byte. `output` is the file that the list goes to, which may lie in the folder."""
    if not folder.is_dir():
        raise KilnError(f"{folder} is not a folder; name the one that holds the model's config.json")
    sizes: list[int] = []
    told = time.monotonic()

    def done(size: int) -> None:
        nonlocal told
        sizes.append(size)
        if time.monotonic() - told > _REPORT_SECONDS:
            told = time.monotonic()
            note(f"hashed {len(sizes)} files, {text.size(sum(sizes))}")

    # A cut shard shows in seconds, and should not wait for hundreds of GB to be read.
    _require_sound(folder, survey.survey(folder, lambda name, stat: False))
    found = _require_sound(folder, survey.survey(folder, lambda name, stat: True, done))
    for name in [name for name in found if output and os.path.samestat(output, (folder / name).stat())]:
        del found[name]
        if name.endswith(_LOADED):
            note(f"warning: move {name} out of {folder}, or `kiln deploy` will take it for an added file")
    return Listing.from_json(found, str(folder))


def _require_sound(folder: Path, found: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    if faults := [f"{name} {file['fault']}" for name, file in found.items() if "fault" in file]:
        raise KilnError(f"{folder}: {summary(faults)}")
    return found


def load(path: Path) -> Listing:
    """From a folder, or from what `kiln weights` or `sha256sum` wrote."""
    if path.is_dir():
        return of_folder(path)
    with path.open("rb") as file:
        data = file.read(_LARGEST_LIST + 1)
    if len(data) > _LARGEST_LIST:
        raise KilnError(
            f"{path} is not a list of hashes; name the model's folder, or what `kiln weights` wrote"
        )
    written = textfile.decode(data, path)
    if written.lstrip().startswith("{"):
        return Listing.from_json(
            schema.versioned(written.encode(), str(path), SCHEMA).get("files"), str(path)
        )
    return Listing.from_json(_parse(written, path), str(path))


def _parse(written: str, path: Path) -> dict[str, File]:
    files: dict[str, File] = {}
    for number, line in enumerate(map(str.strip, written.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        match = next(filter(None, (form.fullmatch(line) for form in _LINES)), None)
        if match is None:
            raise KilnError(
                f"{path}, line {number}: expected a SHA-256 and a file's name, as `sha256sum` writes"
            )
        name, file = match["name"].removeprefix("./"), File(sha256=match["hash"].lower())
        if match["escaped"]:
            name = re.sub(r"\\(.)", lambda escape: {"n": "\n", "r": "\r"}.get(escape[1], escape[1]), name)
        if ".." not in name.split("/") and not survey.counts(name):
            note(f"{path}, line {number}: {name} is no part of a checkpoint, and is left out")
        elif files.setdefault(name, file) != file:
            raise KilnError(f"{path}, line {number}: {name} has another hash above")
    return files
