"""Files that appear whole or not at all, whatever kills the process and however many write at once."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kiln.errors import KilnError
from kiln.system import locks
from kiln.system.progress import note

_SCRATCH_PREFIX = "kiln-scratch-"
WAIT_SECONDS = 60.0


def _is_still(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def _full_disk_named(path: Path, mend: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise KilnError(f"{path}: {error.strerror}; {mend}") from error
        raise


def _lock(path: Path, doing: str, timeout: float | None) -> int:
    told = False
    while True:
        try:
            descriptor, writable = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), True
        except PermissionError:
            if not os.access(path.parent, os.W_OK):
                raise KilnError(f"{path.parent}: you may not write to this folder") from None
            try:  # another user's, which we can still wait for and then remove
                descriptor, writable = os.open(path, os.O_RDONLY | os.O_NOFOLLOW), False
            except FileNotFoundError:
                continue
        try:
            locks.acquire(descriptor, doing, timeout, quiet=told)
        except BaseException:
            os.close(descriptor)
            raise
        told = True
        # The writer before us renamed or removed the file that we waited on.
        if _is_still(path, descriptor):
            if writable:
                return descriptor
            path.unlink()
        os.close(descriptor)


def write(path: Path, data: bytes | str) -> None:
    """Give `path` these contents, which may be empty. Text is written as UTF-8.

    A byte of the command line that was not text is written as its escape, which JSON reads back.
    """
    with replacing(path, even_empty=True) as file:
        file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)


@contextmanager
def replacing(path: Path, *, even_empty: bool = False) -> Iterator[BinaryIO]:
    """Write the next contents of `path`, one writer at a time. Empty ones count only if `even_empty`.

    The unfinished copy is also the lock. The kernel frees it when its holder dies, and the next
    writer reuses the file, so a kill leaves neither a stale lock nor a growing heap of copies.
    """
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise KilnError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise KilnError(f"cannot write {path}: it is not a regular file")
    partial = path.with_name(f".{path.name}.partial")
    with _full_disk_named(path, "it is unchanged. Free some space and run the command again"):
        descriptor = _lock(partial, f"writing {path}", WAIT_SECONDS)
        try:
            os.ftruncate(descriptor, 0)
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            if even_empty or os.fstat(descriptor).st_size:
                _commit(descriptor, partial, path)
        finally:
            if _is_still(partial, descriptor):
                partial.unlink()
            os.close(descriptor)


def _commit(descriptor: int, partial: Path, path: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):
        before = path.stat()
        os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
        os.fchown(descriptor, -1, before.st_gid)
        os.fchown(descriptor, before.st_uid, -1)
    os.fsync(descriptor)
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        note(f"{path} is written, but its folder could not be flushed to disk: {error.strerror}")
    finally:
        os.close(folder)


@contextmanager
def new_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Fill the empty folder that this yields, and it becomes `path`. With `replace`, one may be there.

    Two folders cannot be swapped in one step. If a kill falls between the two, the next call puts the
    old one back before it starts.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, old, lock = (path.with_name(f".{path.name}.{end}") for end in ("partial", "old", "writing"))
    descriptor = _lock(lock, f"writing {path}", None)
    try:
        if old.exists() and not path.exists():
            old.rename(path)
        for stale in (partial, old):
            shutil.rmtree(stale, ignore_errors=True)
        with _full_disk_named(path, "it is unchanged. Free some space and run the command again"):
            partial.mkdir()
            yield partial
        if replace and path.exists():
            path.rename(old)
        try:
            partial.rename(path)
        except BaseException:
            if old.exists():
                old.rename(path)
            raise
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.unlink()
        os.close(descriptor)


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder. Those of killed runs, which may hold gigabytes, are removed first."""
    root = Path(tempfile.gettempdir())
    for stale in root.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError, locks.Busy), _held(stale, 0):
            if stale.lstat().st_uid == os.geteuid():
                shutil.rmtree(stale)
    with _full_disk_named(root, "free some space there, or set TMPDIR to a larger disk"):
        while True:
            folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX))
            with _held(folder, None) as ours:
                if not ours:  # another run swept it before we had locked it
                    continue
                try:
                    yield folder
                finally:
                    shutil.rmtree(folder, ignore_errors=True)
                return


@contextmanager
def _held(folder: Path, timeout: float | None) -> Iterator[bool]:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        yield False
        return
    try:
        locks.acquire(descriptor, f"using {folder}", timeout, quiet=True)
        yield _is_still(folder, descriptor)
    finally:
        os.close(descriptor)
