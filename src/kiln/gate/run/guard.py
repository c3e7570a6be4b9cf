"""Brings the pinned release back however the gate run ends, kill -9 included.

The work is done by a forked process in a session of its own, which waits for a pipe to close.
The kernel closes that pipe when the run dies, so a pass, a failure and a crash all take one path.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.gate.run.shell import Shell
from kiln.system.programs import kill_group
from kiln.system.progress import say

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def guarded(shell: Shell, restore: Callable[[], None]) -> Iterator[list[str]]:
    """Call `restore` after the block. If that fails, the yielded list gains the reason."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    guard = os.fork()
    if guard == 0:
        os.close(writer)
        _stand_guard(reader, restore)
    os.close(reader)

    def watch(group: int, running: bool) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(writer, f"{group} {running:d}\n".encode())

    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    handlers = {
        ending: signal.signal(ending, signal.default_int_handler)
        for ending in _ENDINGS
        if signal.getsignal(ending) != signal.SIG_IGN
    }
    unwatched, shell.watch = shell.watch, watch
    problems: list[str] = []
    try:
        yield problems
    finally:
        shell.watch = unwatched
        os.close(writer)
        try:
            _, status = os.waitpid(guard, 0)
            if os.WIFSIGNALED(status):  # someone killed the guard, and left us
                status = _restore(restore)
            if status:
                problems.append(
                    "the servers are NOT as the run found them: see above, and mend that yourself"
                )
        except KeyboardInterrupt:
            say(f"process {guard} is still bringing the pinned release back")
            raise
        finally:
            for ending, handler in handlers.items():
                signal.signal(ending, handler)


def _stand_guard(reader: int, restore: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        for ending in _ENDINGS:
            # Not SIG_IGN, which the restored server would inherit.
            signal.signal(ending, lambda number, frame: None)
        with os.fdopen(reader) as pipe:
            groups = dict(line.split() for line in pipe)
        for group, running in groups.items():
            if running == "1":
                kill_group(int(group))
        status = _restore(restore)
    finally:
        os._exit(status)  # never back into the parent's code


def _restore(restore: Callable[[], None]) -> int:
    try:
        restore()
    except (KilnError, OSError, ServerFailure) as error:
        say(f"COULD NOT BRING THE PINNED RELEASE BACK: {error}")
        return 1
    return 0
