"""Runs every outside command of a gate run, and keeps its command line."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from kiln.formats.schema import Json
from kiln.formats.secrets import mask
from kiln.release.ledger.entries import now
from kiln.system import programs
from kiln.system.programs import Finished


def ending(finished: Finished) -> str:
    """How a command ended, fit for evidence and messages."""
    return mask(finished.describe())[:1000]


@dataclass
class Shell:
    folder: Path  # where commands run
    journal: Callable[[Json], None] | None = None
    # Told of each command's process group as it starts and ends, so that a crash leaves none behind.
    watch: Callable[[int, bool], None] = field(default=lambda group, running: None)

    def run(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None,
        env: Mapping[str, str] | None = None,
        pipe: bool = False,
        record: bool = True,
    ) -> Finished:
        """Run a shell line or an argument list, with its two outputs merged through a file.

        A server that a start command leaves behind would hold a pipe open for ever, and be killed by its
        closing. With `pipe` each output has a pipe of its own, so that no log line lands inside a result.
        """
        if record and self.journal:
            self.journal({"time": now(), "command": command, "env": dict(env or {})})
        with ExitStack() as watching:

            def began(group: int) -> None:
                watching.callback(self.watch, group, False)
                self.watch(group, True)

            return programs.run(
                ["/bin/sh", "-c", command] if isinstance(command, str) else command,
                timeout=timeout,
                cwd=self.folder,
                env={**os.environ, **(env or {})},
                output="apart" if pipe else "file",
                own_group=True,
                on_start=began,
            )
