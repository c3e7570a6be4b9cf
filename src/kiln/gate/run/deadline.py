"""The time by which production must be back."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from kiln.errors import KilnError
from kiln.system import text, times

# A load may be slower than the slowest so far, and the server on trial must first be stopped.
_LOAD_SLACK, _STOP_S = 1.5, 5
_REPEAT_S = 5  # tidying up after the first alarm may itself wait on a server that hangs


class OutOfTime(BaseException):
    """Like Ctrl-C, it cuts any step short, and no step takes it for a failure of the server."""


@dataclass
class Deadline:
    back_by: datetime | None
    down: bool  # whether the pinned release must be brought back
    load_s: float  # as estimated
    _seen_s: float = 0
    _enforced: bool = False

    @property
    def reserve_s(self) -> float:
        return _STOP_S + _LOAD_SLACK * (self._seen_s or self.load_s) * self.down

    def left(self) -> float:
        """The seconds that remain for measuring."""
        return self.back_by.timestamp() - self.reserve_s - time.time() if self.back_by else math.inf

    def spare_s(self, run_s: float) -> float:
        """What a run of this length would leave. Its last load, of the pinned release, has the reserve."""
        return self.left() - (run_s - self.load_s * self.down)

    def require_time(self) -> None:
        if self.back_by and self.left() <= self.load_s * self.down:
            raise KilnError(
                f"{times.utc(self.back_by)} is too soon: one load takes {text.duration(self.load_s)} "
                f"(estimate.load_s, or earlier runs), and {text.duration(self.reserve_s)} are kept for "
                "bringing production back. Nothing was stopped"
            )

    def saw_baseline_load(self, seconds: float) -> None:
        self._seen_s = max(self._seen_s, seconds)
        self._set_alarm()

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Raise OutOfTime in the block, when only the reserve is left."""
        before = signal.signal(signal.SIGALRM, _ring)
        try:
            self._enforced = True
            self._set_alarm()
            yield
        finally:
            self._enforced = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def _set_alarm(self) -> None:
        if self._enforced and self.back_by:
            if (left := self.left()) <= 0:
                raise OutOfTime
            signal.setitimer(signal.ITIMER_REAL, min(left, 10**8), _REPEAT_S)


def _ring(number: int, frame: object) -> None:
    raise OutOfTime
