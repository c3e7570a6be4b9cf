"""Bring a folder of lock files into line with its wanted.toml."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from kiln.build import places
from kiln.build.locking import own_vllm
from kiln.build.locking.project import Project
from kiln.build.pins import conda, cuda, local, lockfile, wanted, wheels
from kiln.build.pins.lockfile import Pin
from kiln.build.pins.uv import Uv
from kiln.build.pins.wanted import Request
from kiln.build.setup import pinned, seed, tools
from kiln.errors import KilnError
from kiln.system import files
from kiln.system.progress import say

OLDEST_HOST_GLIBC = "2.31"
IMAGE_GLIBC = "2.34"


@dataclass(frozen=True)
class Order:
    """What the user asked to move, besides what wanted.toml forces."""

    sync: bool = False
    packages: Sequence[str] = ()  # to their newest versions
    vllm: str | None = None  # a version, or a wheel
    source: Path | None = None
    ignore_as_of: bool = False

    @property
    def everything(self) -> bool:
        return not (self.sync or self.packages or self.vllm is not None)

    @property
    def names(self) -> set[str]:
        return {form for name in self.packages for form in forms(name)}


def forms(name: str) -> set[str]:
    """conda-forge keeps the underscores and dots that PyPI folds."""
    return {name.lower(), canonicalize_name(name)}


def _platform(project: Project) -> tuple[str, ...]:
    """The image's Python and glibc, as major.minor."""
    versions = {pin.name: ".".join(pin.version.split(".")[:2]) for pin in project.pins("system")}
    return tuple(versions.get(name, "") for name in ("python", "sysroot_linux-64"))


def _local_wheels(project: Project, name: str, request: Request) -> list[Pin]:
    """Replace each wheel's path in `request` by its name, version and hash, which any machine can read."""
    pins = [own_vllm.wheel(request)] if "vllm-wheel" in request else []
    for number, spec in enumerate(request.get("pypi", [])):
        if not (found := wanted.local_wheel(spec)):
            continue
        path, extras = found
        here = [root / path for root in (project.root, project.kiln) if root and (root / path).exists()]
        locked = [pin for pin in project.pins(name) if pin.local and pin.file == path.name]
        if locked and not here:  # it was locked on another machine
            pin = locked[0]
        else:
            file = here[0] if here else project.root / path
            pinned.keep(pin := local.wheel(file), file)
        if pin.name == "vllm":
            raise KilnError(
                f"wanted.toml names {path.name}; pin a vLLM with `kiln lock --vllm WHEEL --source TREE`"
            )
        request["pypi"][number] = f"{pin.name}{extras}=={pin.version}"
        request.setdefault("files", {})[pin.file] = pin.sha256
        pins.append(pin)
    return pins


def _is_newer(one: Pin, other: Pin) -> bool:
    if one.kind == "conda":
        return conda.is_newer(one, other)
    return Version(one.version) > Version(other.version)


def _held(project: Project, name: str, request: Request, order: Order) -> list[Pin]:
    """The pins that stay unless they are forced to move. Editing as-of lets go of them all."""
    own = project.own_lock(name)
    pins = lockfile.read(own) if own.exists() else []
    if not (kilns := project.kilns_lock(name)):
        return pins if _holds(own, request, order) else []
    held = {(pin.kind, pin.name): pin for pin in lockfile.read(kilns)}
    for pin in pins:  # a package that the user has mended stays mended, until kiln's pin overtakes it
        theirs = held.get((pin.kind, pin.name))
        if _is_newer(pin, theirs) if theirs else not order.everything:
            held[pin.kind, pin.name] = pin
    return list(held.values())


def _holds(lock: Path, request: Request, order: Order) -> bool:
    return not order.everything and lockfile.request(lock).get("as-of") == request["as-of"]


def _uv(project: Project, request: Request, order: Order) -> Uv:
    program = tools.find("uv", None if project.kiln else project.locks)
    return Uv(program, places.cache() / "uv", pinned.indexes(), request, order.ignore_as_of)


def _sdists(request: Request, pins: Sequence[Pin], known: Sequence[Pin]) -> list[Pin]:
    found = []
    for pin in pins:
        if pin.name == "vllm" and "vllm-source" in request:
            found += own_vllm.sources(request, known)
        elif pin.name in request.get("sdists", []):
            same = [each for each in known if (each.kind, each.name) == ("sdist", pin.name) and pin in known]
            found += [each for each in same if not each.local] or [wheels.sdist(pinned.indexes(), pin)]
    return found


def _resolve(project: Project, name: str, request: Request, own: Sequence[Pin], order: Order) -> None:
    path = project.own_lock(name)
    if name.startswith("host/"):
        versions = lockfile.versions(path) if _holds(path, request, order) else []
        text = wheels.for_any_python(_uv(project, request, order), versions, order.names)
        lockfile.write_requirements(path, request, text)
        return
    known, held = project.pins(name), _held(project, name, request, order)
    pins: list[Pin] = []
    if "conda" in request:
        glibc = OLDEST_HOST_GLIBC if name.startswith("tools/") else IMAGE_GLIBC
        held_conda = [pin for pin in held if pin.kind == "conda"]
        pins += conda.solve(request["conda"], glibc, wanted.moment(request["as-of"]), held_conda, order.names)
    if "pypi" in request:
        pinned.require_local(own)
        agree = project.pins(request["agrees-with"]) if "agrees-with" in request else []
        given = wheels.Given(
            known, held, order.names, agree, {pin: pinned.under_its_name(pin) for pin in own}
        )
        python, glibc = _platform(project)
        found = wheels.for_image(_uv(project, request, order), python, glibc, given)
        for warning in cuda.mismatches(found, known, pinned.path):
            say(f"warning: {warning}")
        pins += found + _sdists(request, found, known)
    lockfile.write(path, request, pins)


def _lock_seed(project: Project, names: list[str]) -> None:
    system = {pin.name: pin for pin in project.pins("system")}
    if absent := [name for name in names if name not in system]:
        raise KilnError(f"wanted.toml: [seed] names {', '.join(absent)}, which [system] does not hold")
    pins = [system[name] for name in names]
    request = {"files": [pin.file for pin in pins]}
    if lockfile.request(project.own_lock("seed")) != request:
        say("hashing the seed; the next build runs every step again")
        with files.scratch() as scratch:
            lockfile.write(
                project.own_lock("seed"), request, sha256=seed.nar_hash(seed.assemble(pins, scratch))
            )


def _answers(lock: Path, request: Request) -> bool:
    """Whether kiln's lock is the answer to a user's request. A later as-of alone moves nothing."""
    return {**lockfile.request(lock), "as-of": None} == {**request, "as-of": None}


def relock(project: Project, order: Order) -> None:
    """Resolve each set whose request has changed, that builds on one that moved, or that `order` names."""
    whole = project.wanted()
    pyproject = {} if project.kiln else wanted.read_toml(project.root / "pyproject.toml")["project"]
    platform, moved = _platform(project), set()
    for name, request in wanted.requests(whole, pyproject.get("dependencies", [])).items():
        own = _local_wheels(project, name, request)
        before = lockfile.versions(project.lock(name))
        asked = any(package in order.names for package, _ in before)
        shifted = "pypi" in request and (
            _platform(project) != platform or request.get("agrees-with") in moved
        )
        if kilns := project.kilns_lock(name):
            if not (asked or shifted or project.own_lock(name).exists()) and _answers(kilns, request):
                continue
            request["over"] = local.sha256(kilns)  # nix/pins.nix refuses a lock made over another
        if asked or shifted or order.everything or lockfile.request(project.own_lock(name)) != request:
            say(f"resolving {name}")
            _resolve(project, name, request, own, order)
            if lockfile.versions(project.lock(name)) != before:
                moved.add(name)
    if not project.kiln:
        _lock_seed(project, whole["seed"].get("packages", []))
