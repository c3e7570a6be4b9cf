"""wanted.toml: what to pin."""

import json
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement

from kiln.build.pins.pypi import redacted
from kiln.errors import KilnError
from kiln.formats import schema
from kiln.system import files, textfile

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Request = dict[str, Any]

OWN_SETS = ("system", "wheels")  # what a user's own flake can add to
VLLM_KEYS = ("vllm", "vllm-wheel", "vllm-source")
IMAGE_SETS = (*OWN_SETS, "build", "csrc")
_SETS = (*IMAGE_SETS, "check")
_NEEDED = ("vllm", "as-of", "seed", "host", "tools", *OWN_SETS, "build", "check")
_LOCAL = re.compile(
    r"(?:[\w.-]+\s*(?P<extras>\[[\w\s,.-]*\])?\s*@\s*)?(?P<place>.+\.whl)(?P<more>\[[\w\s,.-]*\])?"
)


class _File(TypedDict):
    file: str
    sha256: str


class _Source(_File, total=False):
    commit: str


class _System(TypedDict, total=False):
    conda: list[str]


class _Wheels(TypedDict, total=False):
    pypi: list[str]
    override: list[str]


class _Seed(TypedDict, total=False):
    packages: list[str]


_Names = list[str]
_Set = TypedDict(
    "_Set",
    {
        "conda": _Names,
        "pypi": _Names,
        "override": _Names,
        "sdists": _Names,
        "with-project": bool,
        "agrees-with": str,
    },
    total=False,
)
_Top = TypedDict(
    "_Top", {"vllm": str, "vllm-wheel": _File, "vllm-source": _Source, "as-of": str}, total=False
)


class _Own(_Top, total=False):
    system: _System
    wheels: _Wheels


class _Kilns(_Top, total=False):
    system: _Set
    seed: _Seed
    wheels: _Set
    build: _Set
    csrc: _Set
    check: _Set
    host: dict[str, _Set]
    tools: dict[str, _Names]


def read_toml(path: Path, shown: str = "") -> dict[str, Any]:
    try:
        return tomllib.loads(textfile.read_text(path))
    except ValueError as error:
        raise KilnError(f"{shown or path.name}: {error}") from None


def moment(text: str) -> datetime:
    try:
        return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")
    except (TypeError, ValueError):
        raise KilnError(f'as-of is {text!r}; write a time such as "2026-12-25T00:00:00Z"') from None


def _checked(path: Path, hint: Any) -> dict[str, Any]:
    wanted = read_toml(path)
    if problem := schema.problem(wanted, hint, closed=True):
        raise KilnError(f"{path.name}: {problem}")
    if "as-of" in wanted:
        moment(wanted["as-of"])
    if ("vllm-wheel" in wanted or "vllm-source" in wanted) and not all(key in wanted for key in VLLM_KEYS):
        raise KilnError(f"{path.name}: {', '.join(VLLM_KEYS)} go together; `kiln lock --vllm` writes them")
    return wanted


def load(path: Path) -> dict[str, Any]:
    """kiln's own wanted.toml."""
    wanted = _checked(path, _Kilns)
    if missing := [key for key in _NEEDED if key not in wanted]:
        raise KilnError(f"{path.name} lacks {', '.join(missing)}")
    return wanted


def load_over(kilns: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """kiln's wanted.toml with that of a user's own flake added to it."""
    own = _checked(path, _Own)
    vllm = own if "vllm" in own else kilns
    merged = {key: vllm[key] for key in VLLM_KEYS if key in vllm}
    merged["as-of"] = max(kilns["as-of"], own.get("as-of", kilns["as-of"]), key=moment)
    for name in OWN_SETS:
        added = {key: kilns[name].get(key, []) + specs for key, specs in own.get(name, {}).items()}
        merged[name] = kilns[name] | added
    return merged


def local_wheel(spec: str) -> tuple[Path, str] | None:
    """The path and the extras, such as `[fast]`, of a spec that names a wheel's file."""
    if not (match := _LOCAL.fullmatch(spec.strip())):
        return None
    place = match["place"]
    if place.startswith("file:"):
        place = unquote(urlsplit(place).path)
    return None if "://" in place else (Path(place).expanduser(), match["extras"] or match["more"] or "")


def _check_specs(name: str, request: Request) -> None:
    """A request is copied into its lock, and handed to the resolvers."""
    if (idle := request.keys() & {"override", "sdists"}) and "pypi" not in request:
        raise KilnError(f"wanted.toml, [{name}]: {min(idle)} needs pypi")
    for key in ("conda", "pypi", "override"):
        for spec in request.get(key, []):
            place = f"wanted.toml, [{name.replace('/', '.')}]: {redacted(spec)!r}"
            if key == "pypi" and not name.startswith("host/") and local_wheel(spec):
                continue
            if "://" in spec or "::" in spec:
                raise KilnError(
                    f"{place} names where a file comes from, which a lock never holds. Name the package, and "
                    "set its index or mirror as docs/build/pins.md says; "
                    "or download the wheel and give its path"
                )
            try:
                if key != "conda" and Requirement(spec).url:
                    raise InvalidRequirement
            except InvalidRequirement:
                raise KilnError(
                    f"{place} is neither a requirement, such as acme>=1.2, nor the path of a wheel in pypi"
                ) from None


def requests(wanted: Mapping[str, Any], dependencies: list[str]) -> dict[str, Request]:
    """Each set's request, by the name of its lock file. `dependencies` are kiln's own."""
    # Tools first, since uv is one of them.
    tables = {f"tools/{program}": {"conda": specs} for program, specs in wanted.get("tools", {}).items()}
    tables |= {name: wanted[name] for name in _SETS if name in wanted}
    tables |= {f"host/{name}": table for name, table in wanted.get("host", {}).items()}
    found: dict[str, Request] = {}
    for name, table in tables.items():
        if "agrees-with" in table and table["agrees-with"] not in found:
            raise KilnError(f"wanted.toml, [{name}]: agrees-with must name an earlier table, such as wheels")
        request: Request = {"as-of": wanted["as-of"], **table}
        pypi = table.get("pypi", []) + (dependencies if request.pop("with-project", False) else [])
        if pypi:
            request["pypi"] = [spec.replace("{vllm}", wanted["vllm"]) for spec in pypi]
        if name == "wheels":
            request |= {key: wanted[key] for key in VLLM_KEYS[1:] if key in wanted}
        _check_specs(name, request)
        found[name] = request
    return found


def is_answered(request: Request, locked: Request) -> bool:
    """Whether a lock was made for this request, as far as can be told without its local wheels."""
    specs, answered = request.get("pypi", []), locked.get("pypi", [])
    return (
        all(request.get(key) == locked.get(key) for key in ("conda", "override", "sdists", *VLLM_KEYS))
        and len(specs) == len(answered)
        and all(
            path[0].name in locked.get("files", {}) if (path := local_wheel(spec)) else spec == answer
            for spec, answer in zip(specs, answered, strict=True)
        )
    )


def assign(path: Path, key: str, value: str | Mapping[str, str] | None, after: str = "") -> None:
    """Set or drop a top-level key, keeping the comments. A new one follows `after`, or comes first."""
    if isinstance(value, Mapping):
        line = f"{key} = {{ {', '.join(f'{name} = {json.dumps(each)}' for name, each in value.items())} }}\n"
    else:
        line = "" if value is None else f"{key} = {json.dumps(value)}\n"

    def line_of(name: str) -> re.Match[str] | None:
        return re.search(rf"""(?m)^[ \t]*["']?{name}["']?[ \t]*=.*\n?""", text)

    text = textfile.read_text(path).rstrip("\n") + "\n"
    if present := line_of(key):
        start, end = present.span()
    else:
        start = end = before.end() if after and (before := line_of(after)) else 0
    files.write(path, text[:start] + line + text[end:])
    if read_toml(path).get(key) != value:
        raise KilnError(f"{path.name}: write {key} on one line, above the first table")
