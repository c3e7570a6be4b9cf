"""Write an imported fork into a checkout: its patches, and the overlay that lists them."""

import re
from collections.abc import Sequence
from pathlib import Path

from kiln.build.patching.importing import Imported
from kiln.errors import KilnError
from kiln.system import files, programs
from kiln.system.progress import say

_START = "  # `kiln patch import --replace` rewrites from here\n"
_END = "  # to here, and keeps the rest.\n"
_OWN = re.compile(f"{re.escape(_START)}.*?{re.escape(_END)}", re.DOTALL)


def overlay_text(root: Path, name: str, replace: bool) -> str:
    """The overlay that an import may rewrite: the present one, or a new one."""
    overlay = root / "overlays" / f"{name}.nix"
    if not overlay.exists():
        return f"# A fork's commits, as patches.\nfinal: prev: {{\n{_START}{_END}}}\n"
    if not _OWN.search(text := overlay.read_text()):
        raise KilnError(f"the arm {name} exists, and was not imported; choose another name")
    if not replace:
        raise KilnError(
            f"the arm {name} exists; --replace imports it again, and drops any edits to its patches"
        )
    return text


def base_of(overlay: str) -> str:
    """The arm that an overlay starts from."""
    found = re.search(r'startsFrom = "([^"]+)";', overlay)
    return found[1] if found else "control"


def lineage(root: Path, name: str) -> list[str]:
    """An arm, the one that it starts from, and so on."""
    found: list[str] = []
    while name not in found and (overlay := root / "overlays" / f"{name}.nix").exists():
        found.append(name)
        name = base_of(overlay.read_text())
    return found


def patches_of(root: Path, overlay: str) -> set[Path]:
    """Those that the last import wrote."""
    own = "".join(_OWN.findall(overlay))
    return {root / "patches" / file for file in re.findall(r"\.\./patches/([\w.-]+)", own)}


def write(
    root: Path, name: str, overlay: str, imported: Imported, without: Sequence[Path], base: str
) -> list[Path]:
    """Returns the files written. They are added to git's index too, since a flake sees no others."""
    former = patches_of(root, overlay)
    written = {root / "patches" / file: data for file, data in imported.patches.items()}
    if taken := sorted(
        path for path in written.keys() - former if path.exists() and path.read_bytes() != written[path]
    ):
        raise KilnError(f"{taken[0]} exists and is not this arm's; move it, or choose another name")
    earlier = "prev.patches"
    if without:
        names = " ".join(f'"{path.name}"' for path in without)
        earlier = f"builtins.filter (patch: !builtins.elem (baseNameOf patch) [ {names} ]) {earlier}"
    lines = [f"patches = {earlier} ++ [", *(f"  ../patches/{file}" for file in imported.patches), "];"]
    lines += [f'startsFrom = "{base}";'] if base != "control" else []
    lines += ["compileCsrc = true;"] if imported.compiled else []
    settings = _START + "".join(f"  {line}\n" for line in lines) + _END
    written[root / "overlays" / f"{name}.nix"] = _OWN.sub(lambda _: settings, overlay).encode()
    for path, data in written.items():
        files.write(path, data)
    for path in (gone := former - written.keys()):
        path.unlink(missing_ok=True)
    if (root / ".git").exists():
        paths = [str(path.relative_to(root)) for path in [*written, *gone]]
        done = programs.run(
            ["git", "update-index", "--add", "--remove", "--", *paths], timeout=None, cwd=root
        )
        if not done.ok:
            say(f"git could not add the new files; `git add` them before building: {done.errors.strip()}")
    return list(written)
