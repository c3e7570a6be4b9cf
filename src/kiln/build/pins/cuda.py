"""Which major version of CUDA a wheel was built for."""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kiln.build.pins.lockfile import Pin

_IN_NAME = re.compile(r"(?:-cu|-cuda|\+cu|\.cu)(1\d)(?:\d|x)?(?![\da-z])")
_RUNTIME = re.compile(rb"\0libcudart(?:-\w{8})?\.so\.(1\d)[.\d]*\0")
_HEAD = 16 << 20  # a linker puts the names of the libraries that a file needs near its start


def by_name(pin: Pin) -> set[str]:
    """As in nvidia-nccl-cu12, cupy-cuda12x and 2.9.0+cu128."""
    return set(_IN_NAME.findall(f"{pin.name} {pin.version}"))


def by_contents(wheel: Path) -> set[str]:
    """Going by the CUDA runtime that its libraries link to."""
    majors: set[str] = set()
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if re.search(r"\.so[.\d]*$", name):
                with archive.open(name) as library:
                    majors.update(major.decode() for major in _RUNTIME.findall(library.read(_HEAD)))
    return majors


def mismatches(pins: Sequence[Pin], known: Sequence[Pin], file_of: Callable[[Pin], Path]) -> Iterator[str]:
    """Of the wheels that are new since `known`, those for another CUDA. They fail only on a GPU."""
    ours = next((pin.version.partition(".")[0] for pin in pins if pin.name == "nvidia-cuda-runtime"), None)
    before = {pin.name: pin for pin in known if pin.kind == "wheel"}
    for pin in pins if ours and before else []:
        old, majors = before.get(pin.name), by_name(pin)
        if pin == old or (old and by_name(old) == majors and not pin.local):
            continue
        if not majors and not pin.file.endswith("-any.whl"):
            majors = by_contents(file_of(pin))
        if majors and ours not in majors:
            yield (
                f"{pin.name} {pin.version} is built for CUDA {min(majors)}, and the image has CUDA {ours}. "
                f"Look for its CUDA {ours} build"
            )
