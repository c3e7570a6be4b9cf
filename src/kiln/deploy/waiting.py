"""Waiting for a server."""

import time
from collections.abc import Callable, Iterator


class ServerFailure(Exception):
    """The server failed, as opposed to the machinery around it."""


def polling(seconds: float, longest_pause: float = 2) -> Iterator[None]:
    """Tries at once, then less and less often."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        yield
        time.sleep(min(longest_pause, 0.05 + waited / 10))


def wait_until(
    ready: Callable[[], bool], alive: Callable[[], bool], seconds: float, what: str, longest_pause: float = 2
) -> None:
    """`what` is the thing that `ready` asks, such as the URL of /health."""
    for _ in polling(seconds, longest_pause):
        if ready():
            return
        if not alive():
            raise ServerFailure("it exited while starting")
    raise ServerFailure(f"{what} was not OK within {seconds:g} s")
