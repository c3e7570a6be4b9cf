"""The image's compiled kernels, in one archive, and what happens when a kernel is not there.

A member is KEY/LABEL.KIND. The key is a hash of the kernel's source and of all that it was compiled for, so
an edited kernel or another shape finds nothing, and never old code.
"""

import functools
import json
import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from kiln.build.gpucode.listing import PRECOMPILED
from kiln.errors import KilnError
from kiln.formats.jit_log import COMPILING, NOT_COMPILING
from kiln_vllm.jit.kernel_list import Variant
from kiln_vllm.strict import SWITCH, is_on

JOURNAL = "KILN_KERNEL_JOURNAL"

Files = Mapping[str, bytes]  # by suffix


class NotInImage(KilnError):
    """A kernel would have to be compiled, and the strict switch is on."""


def write(path: Path, members: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), data)


def members(key: str, label: str, files: Files) -> dict[str, bytes]:
    return {f"{key}/{label}{suffix}": data for suffix, data in files.items()}


def take(key: str) -> Files:
    """Nothing, if the image has no such kernel."""
    # Each process opens its own, since a forked one would share its parent's place in the file.
    if not (archive := _archive(os.getpid())):
        return {}
    names = [name for name in archive.namelist() if name.startswith(f"{key}/")]
    return {PurePosixPath(name).suffix: archive.read(name) for name in names}


def refuse_if_strict(compiler: str, name: str) -> None:
    if is_on(os.environ):
        raise NotInImage(
            f"{compiler}'s {name} is not in the image for this shape, and {SWITCH}=1 {NOT_COMPILING}; "
            "add it with kiln-list-kernels, or unset that"
        )


def announce(compiler: str, name: str) -> None:
    """Say that a kernel is compiled here. Once vLLM serves, its monitor warns or fails as it was told to."""
    print(f"kiln: {COMPILING}: {compiler}'s {name}", file=sys.stderr, flush=True)
    monitor = sys.modules.get("vllm.utils.jit_monitor")
    if monitor and monitor.is_active():
        monitor._handle_jit_event(backend=compiler, event="JIT compilation", fn_name=name)


def is_listing() -> bool:
    """Whether kiln-list-kernels started this server."""
    return JOURNAL in os.environ


def note(kernel: Variant | str) -> None:
    """Tell it of a kernel in use. One that cannot be listed has only a name."""
    if is_listing():
        with Path(os.environ[JOURNAL]).open("ab", buffering=0) as file:
            file.write(f"{json.dumps(kernel) if isinstance(kernel, str) else kernel.text}\n".encode())


@functools.cache
def _archive(_process: int) -> zipfile.ZipFile | None:
    try:
        return zipfile.ZipFile(f"/{PRECOMPILED}")
    except FileNotFoundError:
        return None
