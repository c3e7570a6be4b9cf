"""Move the pins, all or nothing, and say what changed."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlsplit

from packaging.version import InvalidVersion, Version

from kiln.build import places
from kiln.build.locking import own_vllm
from kiln.build.locking.project import Project
from kiln.build.locking.relock import Order, forms, relock
from kiln.build.pins import lockfile, wanted
from kiln.build.pins.pypi import redacted
from kiln.build.setup import pinned
from kiln.errors import KilnError, UsageError
from kiln.formats import schema
from kiln.system import files, textfile, times
from kiln.system.progress import say

Change = dict[str, str | None]


def _contents(project: Project) -> dict[tuple[str, str], tuple[str, str]]:
    """The version and hash of each pin, by its set and name."""
    found: dict[tuple[str, str], tuple[str, str]] = {}
    for name in project.sets():
        if name.startswith("host/"):  # these pin a version for each Python
            versions = lockfile.versions(project.lock(name))
            for package, _ in versions:
                found[name, package] = (", ".join(v for each, v in versions if each == package), "")
            continue
        for pin in project.pins(name):
            if pin.kind in ("conda", "wheel"):
                found[name, pin.name] = (pin.version, pin.sha256)
            elif pin.local:
                found[name, f"{pin.name}'s source"] = (pin.commit[:12] or pin.version, pin.sha256)
    return found


def changes(before: Project, after: Project) -> list[Change]:
    old, new = _contents(before), _contents(after)
    return [
        {
            "set": key[0],
            "name": key[1],
            "old": old[key][0] if key in old else None,
            "new": new[key][0] if key in new else None,
        }
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def _move_as_of(project: Project) -> None:
    old, now = project.wanted()["as-of"], times.utc(datetime.now(timezone.utc))
    wanted.assign(project.locks / "wanted.toml", "as-of", now)
    for name in project.sets():
        if project.own_lock(name).exists():
            lockfile.restamp(project.own_lock(name), old, now)


def _ask_for_release(project: Project, text: str) -> None:
    try:
        version = str(Version(text))
    except InvalidVersion:
        raise UsageError(
            f"{redacted(text)!r} is not a version; write one such as 0.35.0, or the path of a wheel"
        ) from None
    as_of = wanted.moment(project.wanted()["as-of"])
    for key, value in zip(wanted.VLLM_KEYS, (version, None, None), strict=True):
        wanted.assign(project.locks / "wanted.toml", key, value)
    if (released := pinned.indexes().released("vllm", version)) and released >= as_of:
        _move_as_of(project)


def _ask_for(project: Project, order: Order) -> None:
    """Write the order into wanted.toml."""
    project.wanted()  # a slip in it is named before anything is downloaded
    is_wheel = order.vllm is not None and any(
        each.endswith(".whl") for each in (order.vllm, urlsplit(order.vllm).path)
    )
    if is_wheel != (order.source is not None):
        raise UsageError("a wheel and --source SDIST|TREE go together: Marlin is compiled from that source")
    if order.vllm is not None and order.source is not None:
        own_vllm.ask_for(project.locks / "wanted.toml", order.vllm, order.source)
        _move_as_of(project)  # a nightly may need packages as new as itself
    elif order.vllm is not None:
        _ask_for_release(project, order.vllm)
    elif not order.sync:
        _move_as_of(project)


def _judge(packages: Sequence[str], before: Project, after: Project) -> None:
    now = {name: version for (_, name), (version, _) in _contents(after).items()}
    moved = {change["name"] for change in changes(before, after)}
    for package in packages:
        if not (found := forms(package) & now.keys()):
            mend = schema.suggestion(package, now) or "to add or bound a package, edit wanted.toml"
            raise UsageError(f"no lock pins a package named {redacted(package)!r}; {mend}")
        if not found & moved:
            say(
                f"{package} stays at {now[min(found)]}: nothing newer is published, or a bound forbids it. "
                "Ask for the version in wanted.toml, and `kiln lock` names the bound"
            )


def _files(locks: Path) -> dict[Path, bytes]:
    """But for an editor's swap files, which change while a file is merely open."""
    return {path: textfile.read_bytes(path) for path in locks.rglob("[!.]*") if path.is_file()}


class _NothingMoved(Exception):
    pass


@contextmanager
def moved(project: Project, order: Order) -> Iterator[Project]:
    """Yield the project with new locks. They replace its own only if the block succeeds."""
    if not (project.kiln or places.is_checkout(project.root)):
        raise KilnError(
            "an installed kiln's pins cannot be moved; run ./kiln lock in a checkout, or give --flake"
        )
    with suppress(_NothingMoved), files.new_folder(project.locks, replace=True) as folder:
        before = _files(project.locks)
        if project.locks.exists():
            shutil.copytree(project.locks, folder, dirs_exist_ok=True)
        if project.kiln:
            (folder / "wanted.toml").touch()
        fresh = replace(project, locks=folder)
        _ask_for(fresh, order)
        relock(fresh, order)
        _judge(order.packages, project, fresh)
        yield fresh
        if order.packages and not changes(project, fresh):
            raise _NothingMoved  # so as-of stays too
        if edited := sorted(name for name, _ in before.items() ^ _files(project.locks).items()):
            raise KilnError(
                f"{edited[0]} was edited while kiln locked, so no pin has moved; run the command again"
            )
