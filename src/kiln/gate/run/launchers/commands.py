"""Servers that the user's own commands manage: under Kubernetes, systemd, Slurm, or over ssh."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.gate.plan.model import Plan
from kiln.gate.run.launchers.base import QUERY_TIMEOUT_S, TRACES, Launcher
from kiln.gate.run.shell import Shell, ending
from kiln.gate.side import CANDIDATE, Side
from kiln.system.programs import Finished
from kiln.system.progress import say

# Meant for the server, these would also steer the shell, ssh or kubectl that starts it.
_STEERING = re.compile(r"PATH|HOME|ENV|IFS|(LD|PYTHON|KILN|KUBE|DOCKER|SSH)\w*|(?i:\w+_proxy)")
_VARIABLE = re.compile(r"(?<![\w-])\w+=")


def side_variables(side: Side, args: Sequence[str] | None = None) -> dict[str, str]:
    """Values reach a command as variables, never pasted into it, so they need no quoting."""
    launch = side.launch
    return {
        "KILN_IMAGE": side.image,
        "KILN_DIGEST": side.digest,
        "KILN_ROLE": side.role,
        "KILN_MODEL": launch.model or "",
        "KILN_MODEL_REVISION": launch.revision or "",
        "KILN_SERVE_ARGS": shlex.join(launch.args if args is None else args),
        "KILN_ENV": shlex.join(f"{name}={value}" for name, value in launch.env.items()),
        **({"KILN_ARM": side.arm} if side.arm else {}),
        **({"KILN_BUNDLE": side.bundle} if side.bundle else {}),
    }


class Commands(Launcher):
    how_to_show = (
        "server.start must pass on KILN_MODEL, KILN_MODEL_REVISION, KILN_SERVE_ARGS and KILN_ENV, and "
        "server.identify must print the server's command line, NAME=VALUE variables and weights' folder"
    )

    def __init__(self, plan: Plan, shell: Shell, baseline: Side, candidates: Sequence[Side]) -> None:
        super().__init__(plan, shell, baseline, candidates)
        self.runs_jobs = bool(plan.server.job)
        self._started: list[Side] = []  # the latest one, which tells two sides of one image apart
        self.profiles = self.profiles and bool(plan.server.traces)

    def look(self) -> None:
        said = self._ask(self.baseline, record=False)
        if said.ok and any(side.launch.env for side in self.sides) and not _VARIABLE.search(said.output):
            say("warning: server.identify prints no NAME=VALUE, and the run needs it to show --env")

    def prepare(self) -> None:
        if self.identify(self.baseline) is not None and self.plan.spare:
            raise KilnError(
                "server.spare is set, but server.identify finds a server up; "
                "stop it yourself if it is not production"
            )

    def start(self, side: Side) -> None:
        self._started = [side]
        started = self._start(self.plan.start, side, self.trial_arguments(side))
        if not started.ok:
            raise ServerFailure(f"its start command {ending(started)}")

    def stop(self) -> None:
        up = self.identify(self.candidates[0])
        side = next((each for each in (*self._started, *self.sides) if up == [each.digest]), self.baseline)
        stopped = self.shell.run(self.plan.stop, env=side_variables(side), timeout=self.plan.start_timeout_s)
        # Failing to stop a server that has died by itself is no fault.
        if not stopped.ok and self.identify(side) is not None:
            raise KilnError(f"server.stop {ending(stopped)}")
        self.wait_until_silent()

    def identify(self, side: Side, *, record: bool = True) -> list[str] | None:
        said = self._ask(side, record=record)
        return sorted(set(re.findall(r"sha256:[0-9a-f]{64}", said.output))) if said.ok else None

    def describe(self, side: Side) -> str:
        """A server may inherit kiln's own variables from `start` without their having had any effect."""
        said = self._ask(side).output
        for name, value in side_variables(side, self.trial_arguments(side)).items():
            said = said.replace(f"{name}={value}", "")
        return said

    def logs(self, side: Side) -> Finished:
        return self.shell.run(self.plan.logs, env=side_variables(side), timeout=QUERY_TIMEOUT_S)

    def run_job(self, side: Side, command: Sequence[str]) -> Finished:
        env = side_variables(side) | {"KILN_COMMAND": shlex.join(command)}
        return self.shell.run(self.plan.job, env=env, timeout=self.plan.work_timeout_s)

    def fetch_traces(self, side: Side, folder: Path) -> None:
        env = side_variables(side) | {"KILN_TRACES": TRACES, "KILN_FOLDER": str(folder)}
        if not (copied := self.shell.run(self.plan.traces, env=env, timeout=QUERY_TIMEOUT_S)).ok:
            raise KilnError(f"server.traces {ending(copied)}")

    def restore(self, pinned: Side) -> None:
        self.stop()
        key = "restore" if self.plan.restore else "start"
        if not (started := self._start(getattr(self.plan, key), pinned, pinned.launch.args)).ok:
            raise KilnError(f"server.{key} {ending(started)}")
        if not self.plan.restore:  # `restore` may serve at another address, so its exit status must do
            self.wait_until_healthy(self.url(pinned), lambda: self.identify(pinned, record=False) is not None)
            if self.identify(pinned) != [pinned.digest]:
                raise KilnError(f"server.identify does not print {pinned.digest} after server.start")

    def _start(self, command: str, side: Side, args: Sequence[str]) -> Finished:
        """The side's variables are also set as they are, for a command that runs the server itself."""
        own = {name: value for name, value in side.launch.env.items() if not _STEERING.fullmatch(name)}
        return self.shell.run(
            command, env=own | side_variables(side, args), timeout=self.plan.start_timeout_s
        )

    def _ask(self, side: Side, *, record: bool = True) -> Finished:
        """`identify` must ask the server. Given the answer, it could echo it and never be wrong."""
        env = {"KILN_ROLE": side.role}
        said = self.shell.run(self.plan.identify, env=env, timeout=QUERY_TIMEOUT_S, record=record)
        if said.status in (None, 126, 127):  # the shell's own: the command could not be run
            raise KilnError(f"server.identify {ending(said)}")
        return said


class Running(Commands):
    """Both sides are up next to each other already, and kiln neither starts nor stops them."""

    starts_servers = False
    how_to_show = (
        "Start it so, and have server.identify print its command line, "
        "its NAME=VALUE variables and its weights' folder"
    )

    def url(self, side: Side) -> str:
        return (self.plan.candidate_url if side.role == CANDIDATE else self.plan.url).rstrip("/")

    def prepare(self) -> None:
        for side in self.sides:
            if self.identify(side) is None:
                raise KilnError(f"server.identify finds no {side.name}; start it at {self.url(side)}")

    def start(self, side: Side) -> None:
        pass

    def stop(self) -> None:
        pass
