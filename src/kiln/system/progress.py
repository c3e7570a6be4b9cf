"""Progress goes to standard error, which leaves standard output to results."""

import sys
import time
from contextlib import suppress

from kiln.system.text import duration, printable, printable_lines


def say(message: str) -> None:
    with suppress(OSError):  # a terminal that has hung up must stop nothing
        sys.stderr.write(f"kiln: {printable_lines(message)}\n")  # one write, or threads would interleave
        sys.stderr.flush()


def note(message: str) -> None:
    """As `say`, for a message that quotes others' text and must stay one line."""
    say(printable(message))


class Steps:
    """Says how far a long job has come, as in `[12/87, 3 min 05 s] building layer-vllm`."""

    def __init__(self, total: int = 0) -> None:
        self.total, self.begun, self._start = total, 0, time.monotonic()

    def expect(self, more: int) -> None:
        self.total += more

    def begin(self, what: str) -> None:
        self.begun += 1
        self.total = max(self.total, self.begun)
        note(f"[{self.begun}/{self.total}, {duration(time.monotonic() - self._start)}] {what}")
