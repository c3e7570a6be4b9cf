"""Resolve PyPI requirements, and choose one file for each package."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from kiln.build.pins import local, minimal_update
from kiln.build.pins.lockfile import Pin
from kiln.build.pins.pypi import Indexes, Link, redacted
from kiln.build.pins.uv import Uv
from kiln.errors import KilnError
from kiln.system import files

OLDEST_HOST_PYTHON = "3.10"


@dataclass(frozen=True)
class Given:
    """What a resolution starts from, besides its request."""

    known: Sequence[Pin]  # the pins so far
    held: Sequence[Pin]  # those that move only if they are forced to
    upgrade: Collection[str]  # packages that go to their newest version, whatever that forces
    agree: Sequence[Pin]  # another set's versions, which this one must not contradict
    local: Mapping[Pin, Path]  # wheels that are on no index


def _ranks(python: str, glibc: str) -> dict[tags.Tag, int]:
    version = tuple(map(int, python.split(".")))
    aliases = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
    minors = range(int(glibc.split(".")[1]), 4, -1)
    platforms = [
        f"{name}_x86_64" for minor in minors for name in (f"manylinux_2_{minor}", aliases.get(minor)) if name
    ]
    platforms.append("linux_x86_64")
    abi = "cp" + python.replace(".", "")
    order = [*tags.cpython_tags(version, [abi], platforms), *tags.compatible_tags(version, abi, platforms)]
    return {tag: rank for rank, tag in enumerate(order)}


def _wheels(package: Mapping[str, Any]) -> list[Pin]:
    if "wheels" not in package:
        raise KilnError(
            f"a package asks for {package['name']} by its URL, and locks hold none. "
            "Put its wheel on an index, or name the wheel's file in wanted.toml and override that requirement"
        )
    return [
        Pin(
            "wheel",
            package["name"],
            package["version"],
            file.get("name") or unquote(urlsplit(file.get("url") or file["path"]).path.rpartition("/")[2]),
            file.get("hashes", {}).get("sha256", ""),
            file.get("size", 0),
        )
        for file in package["wheels"]
    ]


def _best(pins: Sequence[Pin], ranks: Mapping[tags.Tag, int]) -> Pin | None:
    fitting = []
    for pin in pins:
        _, _, build, wheel_tags = parse_wheel_filename(pin.file)
        fitting += [(-ranks[tag], build, pin) for tag in wheel_tags if tag in ranks]
    return max(fitting)[2] if fitting else None


def best_wheel(pins: Sequence[Pin], python: str, glibc: str) -> Pin:
    """Of one release's wheels, the one that pip would take on the image."""
    if not (best := _best(pins, _ranks(python, glibc))):
        raise KilnError(
            f"{pins[0].name} {pins[0].version} has no wheel for Python {python} on x86-64 Linux with glibc "
            f"{glibc}; it has {', '.join(pin.file for pin in pins[:3])}"
        )
    return best


def _hashed(indexes: Indexes, pin: Pin) -> Pin:
    """An index that is only a folder on a web server states no hashes."""
    if pin.sha256:
        return pin
    link = indexes.locate(pin.name, pin.file)
    if link.sha256:
        return replace(pin, sha256=link.sha256)
    with files.scratch() as folder:
        indexes.save(link.url, file := folder / pin.file)
        return replace(pin, sha256=local.sha256(file), size=file.stat().st_size)


def sdist(indexes: Indexes, wheel: Pin) -> Pin:
    file = f"{wheel.name.replace('-', '_')}-{wheel.version}.tar.gz"
    return _hashed(indexes, Pin("sdist", wheel.name, wheel.version, file, "", 0))


def _share_a_file(one: Sequence[Link], other: Sequence[Link]) -> bool:
    hashes = {link.file: link.sha256 for link in one}
    return any(
        link.file in hashes and (hashes[link.file] == link.sha256 or None in (hashes[link.file], link.sha256))
        for link in other
    )


def _refuse_namesakes(indexes: Indexes, pin: Pin, known: Collection[str]) -> None:
    """pip's rule takes the highest version on any index, so a stranger could outbid a private package.

    The index that has `pin` is trusted if it also has a file that is pinned already, by its hash in `known`.
    Otherwise every index that lists the name must have a file in common with it, as a partial mirror does.
    """
    listings = {url: indexes.listing(url, pin.name) for url in indexes.settings.urls}
    sources = [url for url, links in listings.items() if any(link.file == pin.file for link in links)]
    trusted = [link for url in sources for link in listings[url]]
    if any(link.sha256 in known for link in trusted):
        return
    # A version such as 2.14+cu130 is a build of another index's project, and no public index takes one.
    projects = {url: links for url, links in listings.items() if any("+" not in link.file for link in links)}
    for url, links in projects.items() if projects.keys() & sources else ():
        if not _share_a_file(links, trusted):
            raise KilnError(
                f"{redacted(sources[0])} and {redacted(url)} both list {pin.name}, with no file in common, "
                f"so one may be a stranger's. Say which you mean with {pin.name}==VERSION in wanted.toml; "
                f"the highest is {pin.version}"
            )


def _exact(request: Mapping[str, Any]) -> set[str]:
    requirements = map(Requirement, [*request["pypi"], *request.get("override", [])])
    return {
        canonicalize_name(each.name)
        for each in requirements
        if any(bound.operator in ("==", "===") and "*" not in bound.version for bound in each.specifier)
    }


def for_image(uv: Uv, python: str, glibc: str, given: Given) -> list[Pin]:
    own = {pin.name: best_wheel([pin], python, glibc) for pin in given.local}
    held = {pin.name: pin for pin in given.held if pin.kind == "wheel" and not pin.local}
    platform = f"--python-version={python}", f"--python-platform=x86_64-manylinux_{glibc.replace('.', '_')}"
    direct = [f"{pin.name} @ {path.as_uri()}" for pin, path in given.local.items()]
    bounds = [f"{pin.name}=={pin.version}" for pin in given.agree if pin.kind == "wheel"]
    versions = {name: pin.version for name, pin in held.items() if name not in own}
    packages = minimal_update.resolve(
        lambda kept: uv.resolve(*platform, extra=direct, constraints=bounds + kept),
        versions,
        given.upgrade,
    )

    ranks, known, exact = _ranks(python, glibc), {pin.sha256: pin for pin in given.known}, _exact(uv.request)
    pins = []
    for package in packages:
        name, kept = package["name"], held.get(package["name"])
        if name in own:
            pins.append(own[name])
        elif kept and kept.version == package.get("version") and _best([kept], ranks):
            pins.append(kept)
        else:
            pin = _hashed(uv.indexes, best_wheel(_wheels(package), python, glibc))
            if pin.sha256 not in known and name not in exact and len(uv.indexes.settings.urls) > 1:
                _refuse_namesakes(uv.indexes, pin, known)
            same = known.get(pin.sha256)
            pins.append(same if same and same.file == pin.file and not same.local else pin)
    names = {pin.name for pin in pins}
    overrides = uv.request.get("override", [])
    if idle := [spec for spec in overrides if canonicalize_name(Requirement(spec).name) not in names]:
        raise KilnError(f"override names {', '.join(idle)}, which nothing needs; to add a package, use pypi")
    return pins


def for_any_python(uv: Uv, held: Sequence[tuple[str, str]], upgrade: Collection[str]) -> str:
    """A requirements file with hashes, which pip can install under any Python that kiln supports."""
    options = ["--universal", f"--python-version={OLDEST_HOST_PYTHON}"]
    options += [f"--upgrade-package={name}" for name in upgrade]
    lines = []
    for package in uv.resolve(*options, held=held):
        usable = [
            pin
            for pin in _wheels(package)
            if pin.file.endswith("-any.whl") or ("manylinux" in pin.file and "x86_64" in pin.file)
        ]
        if usable:  # otherwise the package is for another system
            marker = f" ; {package['marker']}" if "marker" in package else ""
            hashes = [f"--hash=sha256:{_hashed(uv.indexes, pin).sha256}" for pin in usable]
            lines.append(" \\\n    ".join([f"{package['name']}==={package['version']}{marker}", *hashes]))
    return "\n".join(lines) + "\n"
