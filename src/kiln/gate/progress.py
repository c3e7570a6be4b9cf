"""What a run says as it goes."""

import contextlib

from kiln.system import progress


def say(message: str) -> None:
    """Report progress if there is still anywhere to: a terminal that has hung up must stop nothing."""
    with contextlib.suppress(OSError):
        progress.say(message)
