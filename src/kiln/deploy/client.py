"""Calling a runtime's client. A caller that must log or watch each command passes its own `Run`."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from kiln.errors import KilnError
from kiln.formats.secrets import mask
from kiln.system import programs
from kiln.system.programs import Finished

QUERY_SECONDS = 300


class Run(Protocol):
    """It merges the two outputs, and adds `env` to the environment. A mere question is not to `record`."""

    def __call__(
        self, command: Sequence[str], /, *, timeout: float | None, env: Mapping[str, str] | None, record: bool
    ) -> Finished: ...


def run_plainly(
    command: Sequence[str],
    /,
    *,
    timeout: float | None,
    env: Mapping[str, str] | None,
    record: bool,
    stdin: bytes = b"",
) -> Finished:
    """It uses no file, since the disk may be full.

    Nor does it wait for the end of the output: podman leaves helpers behind that hold the pipe open.
    """
    deadline, environment = time.monotonic() + (timeout or float("inf")), {**os.environ, **(env or {})}
    pipe = programs.PIPE
    with programs.started(
        command, env=environment, stdin=pipe, stdout=pipe, stderr=programs.STDOUT
    ) as client:
        assert client.stdin is not None
        with suppress(BrokenPipeError), client.stdin:
            client.stdin.write(stdin)
        client.stdin = None
        while True:
            had_ended = client.poll() is not None
            try:
                output = client.communicate(timeout=0.2)[0]
                break
            except subprocess.TimeoutExpired as expired:
                if had_ended or time.monotonic() > deadline:
                    output = expired.output or b""
                    break
        return Finished(command[0], client.returncode, output, timeout=timeout)


class Client:
    def __init__(self, command: Sequence[str], run: Run = run_plainly) -> None:
        self.command, self._run = list(command), run
        self.guard: Callable[[], object] = lambda: None  # called before each command that may change anything

    def call(
        self,
        *words: str,
        timeout: float | None = QUERY_SECONDS,
        env: Mapping[str, str] | None = None,
        record: bool = True,
    ) -> Finished:
        if record:
            self.guard()
        return self._run([*self.command, *words], timeout=timeout, env=env, record=record)

    def feed(
        self,
        data: str | bytes,
        *words: str,
        timeout: float = QUERY_SECONDS,
        env: Mapping[str, str] | None = None,
    ) -> Finished:
        """Call it with this on its standard input."""
        self.guard()
        stdin = data.encode() if isinstance(data, str) else data
        return run_plainly([*self.command, *words], timeout=timeout, env=env, record=True, stdin=stdin)

    def must(self, *words: str, timeout: float | None = QUERY_SECONDS, record: bool = True) -> Finished:
        said = self.call(*words, timeout=timeout, record=record)
        if not said.ok:
            raise KilnError(self.failure(words[0], said))
        return said

    def failure(self, verb: str, said: Finished) -> str:
        return mask(f"{self.command[0]} {verb} {said.describe()}")

    def document(self, said: Finished) -> Any:
        """The JSON that a command printed among its warnings."""
        lines = said.output.split("\n")
        for number, line in enumerate(lines):
            if line.startswith(("[", "{")):
                try:
                    return json.JSONDecoder().raw_decode("\n".join(lines[number:]))[0]
                except ValueError:
                    continue
        raise KilnError(f"{self.command[0]} printed no JSON where kiln expected some")
