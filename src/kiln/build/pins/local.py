"""Files that are on no index: a wheel of one's own, or the source of one."""

import hashlib
import zipfile
import zlib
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


def require_whole(wheel: Path) -> None:
    if not wheel.is_file():
        raise KilnError(f"there is no file {wheel}")
    try:
        with zipfile.ZipFile(wheel) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} is damaged")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise KilnError(f"{wheel} is not a whole wheel: {error}") from None


def wheel(path: Path) -> Pin:
    require_whole(path)
    return named(path.name, sha256(path), path.stat().st_size)
