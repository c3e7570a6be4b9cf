"""Set up, evaluate and build kiln's flake."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kiln.build import places, source
from kiln.build.locking.project import Project
from kiln.build.patching import edit
from kiln.build.setup import nix, store
from kiln.errors import KilnError, UsageError
from kiln.formats import schema
from kiln.formats.target import DEFAULT
from kiln.system import textfile
from kiln.system.progress import say


def summaries(folder: Path) -> dict[str, str]:
    """Each Nix file's name, with the comment on its first line."""
    lines = {
        path.stem: textfile.to_text(textfile.read_bytes(path), path, "replace").partition("\n")[0]
        for path in sorted(folder.glob("*.nix"))
    }
    return {name: line.lstrip("#").strip() if line.startswith("#") else "" for name, line in lines.items()}


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        guess = schema.suggestion(name, known).replace("did", " Did", 1)
        raise UsageError(f"there is no {kind} {name!r}.{guess} The {kind}s are {', '.join(known)}.")


@dataclass(frozen=True)
class Flake:
    root: Path

    @property
    def url(self) -> str:
        return f"path:{quote(str(self.root))}"

    @property
    def locks(self) -> list[Path]:
        """The folders of locks that its images are built from, kiln's first."""
        return [self.root / "nix/locks"]

    def evaluate(self, attribute: str, function: str = "x: x") -> Any:
        return nix.evaluate(f"{self.url}#{attribute}", "--apply", function)

    def targets(self) -> list[str]:
        return list(summaries(self.root / "targets"))

    def _arms_over(self, target: str) -> str:
        _require("target", target, self.targets())
        return f"(lib.forTarget {nix.string(target)})"

    def of_each_arm(self, expression: str, target: str = DEFAULT) -> Any:
        """The value of a Nix expression of `arm`, by the arm's name."""
        arms = f"{self._arms_over(target)}.arms"
        nix.ensure()
        return self.evaluate("lib", f"lib: builtins.mapAttrs (_: arm: {expression}) {arms}")

    def require_current(self) -> None:
        """An image must not silently lack an edit that its builder has made."""
        edit.require_saved(places.flake())
        if not Project(self.root, self.root / "nix/locks").is_locked():
            raise KilnError("nix/locks/wanted.toml is not what is locked; run `kiln lock --sync`")

    def derivation(self, arm: str, part: str = "image", target: str = DEFAULT, overlay: str = "") -> str:
        """The derivation of one attribute of an arm. `a+b` names a combination. `overlay` is laid on top."""
        scope = f"{self._arms_over(target)}.arm {nix.string(arm)}"
        for name in arm.split("+"):
            _require("arm", name, summaries(self.root / "overlays"))
        if "stock" in arm.split("+") and arm != "stock":
            raise UsageError("stock is upstream without the port, so it cannot be combined with another arm")
        self.require_current()
        nix.ensure()
        scope = f"({scope}).extend ({overlay})" if overlay else scope
        self.prepare("lib", f"lib: [ ({scope}).image ]")
        return str(self.evaluate("lib", f"lib: (({scope}).{part}).drvPath"))

    def prepare(self, attribute: str, to_images: str) -> None:
        """Evaluating an image that compiles csrc/ builds its plan, so its pins must be there first."""
        planners = f"builtins.concatMap (image: image.planners or [ ]) (({to_images}) x)"
        if found := self.evaluate(attribute, f"x: map (planner: planner.drvPath) ({planners})"):
            self.realise(found)
            say("finding what the changes under csrc/ need")

    def realise(
        self, derivations: Sequence[str], link: Path | None = None, *, keep_going: bool = False
    ) -> list[Path]:
        store.provide(derivations, self.locks)
        options = ["--add-root", str(link), "--indirect"] if link else ["--no-gc-warning"]
        options += ["--keep-going"] if keep_going else []
        nix.show(
            "nix-store", "--realise", *derivations, *options, failure="the build failed; the cause is above"
        )
        return [Path(path) for path in nix.query(derivations, "--outputs")]

    def set_up(self) -> None:
        """Add every pinned file to the store, and keep them through garbage collection."""
        nix.ensure()
        roots = places.cache() / "roots"
        roots.mkdir(exist_ok=True)
        checkout = hashlib.sha256(bytes(places.flake())).hexdigest()[:12]
        self.realise([self.evaluate("packages.x86_64-linux.inputs.drvPath")], roots / f"inputs-{checkout}")


@contextmanager
def opened() -> Iterator[Flake]:
    with source.staged() as root:
        yield Flake(root)
