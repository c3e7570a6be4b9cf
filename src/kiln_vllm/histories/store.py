"""The store's files: a folder for each release, and in it a file for each block, named by the block's hash.

A file holds the block and then its checksum. The file's time is that of the block's last use. A release
reads only its own folder. It deletes files from the others too, to keep the bounds on all of them together.
"""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FOLDER = re.compile(r"[0-9a-f]{32}")
_BLOCK = re.compile(r"([0-9a-f]{2})+")
CHECKSUM_BYTES = hashlib.sha256().digest_size
_HOUR_NS = 3600 * 10**9
# The kubelet starts to evict pods when less of a disk than this is free.
_FREE_SHARE = 0.15
_FREE_BYTES = 1 << 30


class File(NamedTuple):
    used_ns: int
    size: int
    folder: str
    name: str


def make_private(root: Path) -> None:
    """Kubernetes opens a volume's files to the pod's group each time that it mounts it."""
    root.mkdir(mode=0o700, exist_ok=True)
    if root.stat().st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
    if stat.S_IMODE(root.stat().st_mode) != 0o700:
        root.chmod(0o700)


def expire(root: Path, hours: int) -> list[File]:
    """Delete the blocks of any release that have not been used for so long. Returns the rest."""
    kept: list[File] = []
    now = time.time_ns()
    for folder in filter(_FOLDER.fullmatch, _names(root)):
        before = len(kept)
        for name in _names(root / folder):
            with suppress(OSError):
                found = os.lstat(path := f"{root}/{folder}/{name}")
                # A time in the future is from a clock that was wrong, and would never expire.
                if not -_HOUR_NS < now - found.st_mtime_ns < hours * _HOUR_NS:
                    os.unlink(path)  # noqa: PTH108
                elif stat.S_ISREG(found.st_mode):
                    kept.append(File(found.st_mtime_ns, found.st_size, folder, name))
        if len(kept) == before:
            with suppress(OSError):
                (root / folder).rmdir()
    return kept


def latest(root: Path, release: str, hours: int) -> list[File]:
    """A release's blocks, whatever layout its engine will choose, from the one that was used last."""
    own = _short(release)
    return sorted((each for each in expire(root, hours) if each.folder.startswith(own)), reverse=True)


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _names(folder: Path) -> list[str]:
    try:
        return [] if _FOLDER.fullmatch(folder.name) and folder.is_symlink() else os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []


def spare_bytes(root: Path) -> int:
    """How much of the volume is free, beyond what must stay so. It may be negative."""
    disk = shutil.disk_usage(root)
    return disk.free - max(_FREE_BYTES, int(_FREE_SHARE * (disk.used + disk.free)))


class Store:
    """One release's blocks. Any thread may read, write or ask, and one thread touches and makes room."""

    def __init__(self, root: Path, release: str, layout: str, most_bytes: int, hours: int) -> None:
        self.root, self._most_bytes, self._hours = root, most_bytes, hours
        self._folder = root / (_short(release) + _short(layout))
        self._touched: dict[bytes, int] = {}
        self._index(expire(root, hours))

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    def __len__(self) -> int:
        return len(self._keys)

    def read(self, key: bytes, block: memoryview) -> bool:
        """Whether `block` now holds what was written. A file that does not is deleted."""
        path, checksum = self._folder / key.hex(), bytearray(CHECKSUM_BYTES)
        with suppress(OSError), path.open("rb", buffering=0) as file:
            count = os.readv(file.fileno(), [block, checksum])
            _uncache(file.fileno())
            if count == len(block) + CHECKSUM_BYTES and checksum == self._checksum(key, block):
                return True
        self._keys.discard(key)
        with suppress(OSError):
            path.unlink()
        return False

    def write(self, key: bytes, block: memoryview, used_ns: int, is_unchanged: Callable[[], bool]) -> None:
        """The block's memory may be reused meanwhile, so the file is kept only if it `is_unchanged`."""
        make_private(self.root)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([block, self._checksum(key, block)])
                file.flush()
                os.fdatasync(descriptor)  # only pages that are on the disk can leave the page cache
                _uncache(descriptor)
                os.utime(descriptor, ns=(used_ns, used_ns))
            if is_unchanged():
                Path(partial).replace(self._folder / key.hex())
                self._keys.add(key)
        finally:
            Path(partial).unlink(missing_ok=True)

    def touch(self, key: bytes, used_ns: int) -> None:
        """Every turn uses all of a history's blocks, so their files are told only when it matters."""
        self._touched[key] = used_ns

    def save_times(self) -> None:
        while self._touched:
            key, used_ns = self._touched.popitem()
            with suppress(OSError):
                os.utime(f"{self._folder}/{key.hex()}", ns=(used_ns, used_ns))

    def make_room(self, wanted: int = 0, used_ns: int = 0) -> int:
        """Keep the bounds, and free `wanted` bytes from blocks older than `used_ns`. Returns the room.

        All releases together take at most half of what the volume can spare. Each takes at most half of
        that, so that a bad release cannot push out the histories of the one to roll back to.
        """
        make_private(self.root)
        self.save_times()
        files = sorted(expire(self.root, self._hours))
        bound = min(self._most_bytes, (sum(each.size for each in files) + spare_bytes(self.root)) // 2)
        # Room is made for many blocks at once, since each time costs a look at every file.
        wanted = wanted and max(wanted, bound // 32)
        own = [each for each in files if each.folder == self._folder.name]
        room, own = self._shrink(own, bound // 2, wanted, used_ns)
        others = [each for each in files if each.folder != self._folder.name]
        room, files = self._shrink(sorted(own + others), bound, room, used_ns)
        self._index(files)
        return room

    def _shrink(self, files: list[File], bound: int, wanted: int, used_ns: int) -> tuple[int, list[File]]:
        """`files` has the oldest first. Returns how much of `wanted` fits, and the files that are left."""
        free, gone = bound - sum(each.size for each in files), 0
        for each in files:
            if free >= (wanted if each.used_ns < used_ns else 0):
                break
            with suppress(OSError):
                (self.root / each.folder / each.name).unlink(missing_ok=True)
                free += each.size
            gone += 1
        return max(0, min(free, wanted)), files[gone:]

    def _index(self, files: list[File]) -> None:
        own = self._folder.name
        names = (each.name for each in files if each.folder == own)
        self._keys = set(map(bytes.fromhex, filter(_BLOCK.fullmatch, names)))

    def _checksum(self, key: bytes, block: memoryview) -> bytes:
        """It covers the file's place too, so a file from another release or block fails it."""
        checksum = hashlib.sha256(self._folder.name.encode() + key)
        checksum.update(block)
        return checksum.digest()


def _uncache(descriptor: int) -> None:
    """The page cache is for the weights."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
