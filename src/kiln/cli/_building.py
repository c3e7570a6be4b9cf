"""What the commands that build share."""

import argparse
import json
from pathlib import Path

from kiln.build.locking.move import Change
from kiln.errors import KilnError
from kiln.formats import target
from kiln.formats.schema import Json
from kiln.system.progress import say


def add_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arm",
        nargs="?",
        default="default",
        metavar="ARM",
        help="an arm, or several joined by +; with --flake, one of its packages",
    )
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--target", default=target.DEFAULT, metavar="NAME", help="default: %(default)s")
    whose.add_argument(
        "--flake", type=Path, metavar="DIR", help="a flake of your own, which chooses the target"
    )


def add_locking(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", type=Path, metavar="SDIST|TREE", help="the source that WHEEL was built from"
    )
    parser.add_argument(
        "--ignore-as-of", action="store_true", help="lock through an index that gives no upload times"
    )


def out_link(path: Path) -> Path:
    if (link := path.absolute()).exists() and not link.is_symlink():
        raise KilnError(f"{link} exists and is not a link to a build; move it")
    return link


def pin_row(change: Change) -> tuple[object, ...]:
    old, new = change["old"] or "(none)", change["new"] or "(none)"
    return change["set"], change["name"], f"{old} -> {new}{' (another file)' if old == new else ''}"


def warn_of_compiling(layout: Path) -> None:
    for name in json.loads((layout / "record.json").read_bytes()).get("not_precompiled", []):
        mend = "; to compile them with the image, add `precompile = prev.precompile // { patched = true; };`"
        say(
            f"warning: a patch changes {name}, so its kernels will compile at start-up, with no hash"
            + (mend if name.startswith("vllm/") else "")
        )


def summary(arm: str, layout: Path) -> Json:
    record = json.loads((layout / "record.json").read_bytes())
    return {"arm": arm, "target": target.of(record).name, "digest": record["digest"]}
