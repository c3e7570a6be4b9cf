"""What `build` and `reproduce` share: which image is meant."""

import argparse
import json
from pathlib import Path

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
