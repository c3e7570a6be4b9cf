"""Work that must end well even if kiln is killed or its terminal goes.

A forked process in a session of its own does it, and reports through a pipe for as long as anybody
listens. Ctrl-C only asks it to turn back.
"""

import io
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.system.progress import say

Work = Callable[[threading.Event], Json]


class WorkerLost(KilnError):
    """Something killed the forked process."""


class _Reports(io.TextIOBase):
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def send(self, kind: str, content: object) -> None:
        data = f"{json.dumps([kind, content])}\n".encode()
        with suppress(BrokenPipeError):
            while data:
                data = data[os.write(self._pipe, data) :]

    def write(self, text: str) -> int:
        self.send("text", text)
        return len(text)


def run(work: Work) -> Json:
    """`work` is given an event that Ctrl-C sets."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    interrupts = 0

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupts
        interrupts += 1
        if interrupts > 1:
            say(f"process {worker} is still bringing the old release back")
            raise KeyboardInterrupt
        os.kill(worker, signal.SIGINT)

    # Held back until both processes are ready for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    if (worker := os.fork()) == 0:
        os.close(reader)
        _serve(work, _Reports(writer), mask)
    os.close(writer)
    listens = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) != signal.SIG_IGN
    )
    before = signal.signal(signal.SIGINT, interrupt) if listens else None
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        last = _relay(reader)
        os.waitpid(worker, 0)
    finally:
        if listens:
            signal.signal(signal.SIGINT, before)
    if "error" in last:
        raise KilnError(last["error"])
    if "result" not in last:
        raise WorkerLost(f"process {worker} was killed while it switched servers; run the command again")
    result: Json = last["result"]
    return result


def _relay(reader: int) -> Json:
    last = {}
    with os.fdopen(reader) as pipe:
        for kind, content in (json.loads(line) for line in pipe if line.endswith("\n")):
            last[kind] = content
            if kind == "text":
                with suppress(OSError):
                    print(content, end="", file=sys.stderr, flush=True)
    return last


def _serve(work: Work, reports: _Reports, mask: set[int | signal.Signals]) -> NoReturn:
    try:
        os.setsid()
        interrupted = threading.Event()
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, lambda number, frame: interrupted.set())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nowhere, descriptor)
        sys.stderr = reports
        reports.send("result", work(interrupted))
    except (KilnError, OSError) as error:
        reports.send("error", str(error))
    except Exception:
        reports.send("error", traceback.format_exc())
    finally:
        os._exit(0)  # never back into the parent's code
