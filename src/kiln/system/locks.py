"""One kiln at a time. The kernel frees a lock when its holder dies, so none is ever stale."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kiln.errors import KilnError
from kiln.system.progress import note

_POLL_SECONDS = 0.05


class Busy(KilnError):
    """Another process held the lock for longer than the caller would wait."""


def acquire(descriptor: int, doing: str, timeout: float | None, *, quiet: bool = False) -> None:
    """Lock an open file or folder. `doing` ends the sentence "another kiln is ..."."""
    start = time.monotonic()
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if timeout is not None and time.monotonic() - start >= timeout:
                waited = f", and has been for the {timeout:g} s that this one waited" if timeout else ""
                raise Busy(f"another kiln is {doing}{waited}; let it finish, or stop it") from None
        if not quiet:
            note(f"waiting for another kiln, which is {doing}")
            quiet = True
        time.sleep(_POLL_SECONDS)


@contextmanager
def held(path: Path, doing: str, *, timeout: float | None) -> Iterator[int]:
    """Hold the lock file `path`. A timeout of 0 refuses at once, and None waits for ever.

    Yields the descriptor: a child that inherits it holds the lock until it too has ended.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:
        if not path.exists():
            raise
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)  # another user's
    try:
        acquire(descriptor, doing, timeout)
        yield descriptor
    finally:
        os.close(descriptor)
