"""A user's own flake, which has kiln as an input."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.build import flake, places, source
from kiln.build.locking.project import Project
from kiln.build.setup import nix, store
from kiln.errors import KilnError, UsageError
from kiln.formats import schema
from kiln.formats.target import DEFAULT
from kiln.system import files
from kiln.system.progress import say

_PACKAGES = "packages.x86_64-linux"


def _copy(folder: Path, copy: Path) -> None:
    if not (folder / "flake.nix").is_file():
        raise UsageError(f"{folder} has no flake.nix")
    if source.in_git(folder):
        source.copy_checkout(folder, copy)
    else:
        shutil.copytree(folder, copy, symlinks=True)
    if not (copy / "flake.nix").exists():
        raise KilnError(f"a flake sees only files that git tracks; run `git add` in {folder}")


def _kiln_among(inputs: dict[str, Any]) -> Path | None:
    direct = [Path(each["path"]) for each in inputs.values() if "path" in each]
    found = [path for path in direct if (path / "nix/scope.nix").exists() and (path / "src/kiln").exists()]
    return next(iter(found), None) or next(
        filter(None, (_kiln_among(each.get("inputs", {})) for each in inputs.values())), None
    )


def _fetch_inputs(folder: Path, copy: Path) -> Path:
    """The root of the flake's kiln. What Nix adds to flake.lock goes back to the user."""
    lock, staged = folder / "flake.lock", copy / "flake.lock"
    committed = staged.read_bytes() if staged.exists() else None
    if lock.exists():
        shutil.copyfile(lock, staged)
    archive = json.loads(nix.run("nix", "flake", "archive", "--json", flake.Flake(copy).url))
    if staged.exists() and staged.read_bytes() != committed:
        if not lock.exists() or lock.read_bytes() != staged.read_bytes():
            files.write(lock, staged.read_bytes())
            say(f"wrote {lock}; commit it")
        if (state := copy / "revision.json").exists():
            state.write_text(json.dumps(json.loads(state.read_bytes()) | {"dirty": True}))
    if not (kiln := _kiln_among(archive["inputs"])):
        raise KilnError(f"{folder / 'flake.nix'} does not have kiln as an input; see docs/build/own-flake.md")
    return kiln


@contextmanager
def _staged(folder: Path) -> Iterator[Project]:
    nix.ensure()
    with files.scratch() as scratch:
        _copy(folder, copy := scratch.resolve() / "source")
        yield Project(copy, copy / "nix/locks", _fetch_inputs(folder, copy))


@contextmanager
def project(folder: Path | None) -> Iterator[Project]:
    """The locks of the flake in `folder`, or with None those of this kiln."""
    if folder is None or folder.resolve() == places.flake():
        yield Project(places.flake(), places.locks())
        return
    with _staged(folder.resolve()) as staged:
        yield Project(folder.resolve(), folder.resolve() / "nix/locks", staged.kiln)


def _require_locked(folder: Path, staged: Project) -> None:
    """An image must not silently lack a package that the user asked for."""
    own = [
        path.name for path in (folder / "nix/locks").glob("*") if path.suffix in (".json", ".nix", ".toml")
    ]
    if untracked := [name for name in own if not (staged.locks / name).exists()]:
        raise KilnError(f"git does not track {', '.join(untracked)}; run `git add nix/locks` in {folder}")
    if "wanted.toml" in own and not staged.is_locked():
        raise KilnError(f"wanted.toml is not what is locked; run `kiln lock --flake {folder} --sync`")


@dataclass(frozen=True)
class OwnFlake(flake.Flake):
    kiln: Path  # the root of its input

    @property
    def locks(self) -> list[Path]:
        return [self.kiln / "nix/locks", self.root / "nix/locks"]

    def derivation(self, arm: str, part: str = "image", target: str = DEFAULT, overlay: str = "") -> str:
        """`arm` names one of the flake's packages. As in kiln's, `image-` may be left off.

        The flake has chosen the target.
        """
        names = self.evaluate(_PACKAGES, "builtins.attrNames")
        choices = (arm, f"{part}-{arm}", *([part] if arm == "default" else []))
        if not (name := next((each for each in choices if each in names), None)):
            mend = schema.suggestion(arm, names) or f"it has {', '.join(names) or 'none'}"
            raise UsageError(f"your flake has no package {arm!r}; {mend}")
        package = f"(builtins.getAttr {nix.string(name)} all)"
        self.prepare(_PACKAGES, f"all: [ {package} ]")
        facts = f'all: {{ path = {package}.drvPath or null; spec = {package}.spec or "{{}}"; }}'
        about = self.evaluate(_PACKAGES, facts)
        if not (state := json.loads(about["spec"]).get("source")):
            raise KilnError(f"your flake's package {name} is not the `.image` of one of kiln's arms")
        if "flake" not in state:
            mend = "give mkArm `flake = self;`"
            if any((self.root / "nix/locks").glob("*.json")):
                raise KilnError(f"{name} would be built without the pins in your nix/locks; {mend}")
            say(f"warning: the provenance of {name} does not name your flake's commit; {mend}")
        return str(about["path"])

    def set_up(self) -> None:
        """Add the pinned files that its packages need, after which plain `nix build` works."""
        self.prepare(_PACKAGES, "builtins.attrValues")
        paths = 'all: builtins.catAttrs "drvPath" (builtins.attrValues all)'
        store.provide(self.evaluate(_PACKAGES, paths), self.locks)


@contextmanager
def opened(folder: Path | None) -> Iterator[flake.Flake]:
    """The flake in `folder`, or with None this kiln's."""
    if folder is None or folder.resolve() == places.flake():
        with flake.opened() as kilns:
            yield kilns
        return
    with _staged(folder.resolve()) as staged:
        assert staged.kiln
        _require_locked(folder, staged)
        yield OwnFlake(staged.root, staged.kiln)
