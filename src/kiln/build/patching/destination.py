"""Where each file of a fork goes in the build, or why it goes nowhere."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kiln.build.patching.model import is_compiled
from kiln.build.patching.pinned import Pinned
from kiln.errors import KilnError

_LEFT_OUT = {
    r"requirements/.*|setup\.(py|cfg)|pyproject\.toml|MANIFEST\.in": (
        "packaging; a new dependency goes in nix/locks/wanted.toml"
    ),
    r"(tests?|docs?|examples|benchmarks?|recipes)/.*|[^/]*\.(md|rst)|(vllm|csrc)/.*\.md": "tests and docs",
    r"csrc/(cpu|rocm)/.*|cmake/(cpu_extension|hipify|rocm).*": "for other hardware",
    r"(docker|tools|\.[^/]*)/.*|(.*/)?\.git[a-z]+": "no part of the image",
}


@dataclass(frozen=True)
class LeftOut:
    why: str


def is_named(path: str, pattern: str) -> bool:
    """Whether `pattern` is this file, a folder above it, or a glob that fits either."""
    plain = posixpath.normpath(pattern)
    return f"{path}/".startswith(f"{plain}/") or any(
        fnmatch.fnmatchcase(path, each) for each in (plain, f"{plain}/*")
    )


def destination(path: str, pinned: Pinned, excluded: Sequence[str]) -> str | LeftOut:
    if any(is_named(path, each) for each in excluded):
        return LeftOut("excluded")
    for pattern, why in _LEFT_OUT.items():
        if re.fullmatch(pattern, path, re.DOTALL):
            return LeftOut(why)
    if path.startswith("rust/"):
        raise KilnError(
            f"the fork changes {path}, and kiln does not compile Rust. Pin a wheel built from the fork with "
            "`kiln lock --vllm WHEEL --source TREE`, or go on without that change: --exclude rust"
        )
    if path.startswith("vllm/") or is_compiled(path):
        return path
    inside = re.sub(r"^(src|python)/", "", path)  # another package's repository may keep it there
    if "/" in inside and any(pinned.under(inside.partition("/")[0])):
        return inside
    return LeftOut("no part of the image")
