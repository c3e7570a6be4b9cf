"""Files that are on no index: a wheel of one's own, or the source of one."""

import hashlib
import zipfile
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from kiln.build.pins import lockfile
from kiln.build.pins.lockfile import Pin
from kiln.errors import KilnError


def sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def named(file: str, digest: str, size: int = 0) -> Pin:
    """The pin of a local wheel, whose file name states its package and version."""
    try:
        name, version, _, _ = parse_wheel_filename(file)
    except InvalidWheelFilename:
        name = None
    if not name or not lockfile.is_file_name(file):
        raise KilnError(
            f"{file!r} is not a wheel's name, such as acme-1.0-py3-none-any.whl; do not rename a wheel"
        )
    return Pin("wheel", name, str(version), file, digest, size, local=True)


def wheel(path: Path) -> Pin:
    if not path.is_file():
        raise KilnError(f"there is no file {path}")
    pin = named(path.name, sha256(path), path.stat().st_size)
    if not zipfile.is_zipfile(path):
        raise KilnError(f"{path} is not a wheel: it is no zip file, or was cut short")
    return pin
