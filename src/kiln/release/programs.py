"""Where crane, cosign and Grype come from."""

import os
from functools import cache
from pathlib import Path

from kiln.build.setup import tools
from kiln.errors import KilnError


@cache
def find(name: str) -> Path:
    """The pinned program, or the one in KILN_TOOLS, which a site with no network sets."""
    folder = os.environ.get("KILN_TOOLS")
    if not folder:
        return tools.find(name)
    path = Path(folder, name).absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise KilnError(f"KILN_TOOLS is set, but {path} is not a program; copy {name} there or unset it")
    return path


def complaint(stderr: bytes) -> str:
    """The reason that crane or cosign gave for failing, without its progress lines."""
    lines = [line.strip() for line in stderr.decode(errors="replace").splitlines() if line.strip()]
    errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
    return (errors or lines or ["it gave no reason"])[-1]
