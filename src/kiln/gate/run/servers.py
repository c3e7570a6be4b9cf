"""Which side is up, whether it is what it should be, and what of its log may be kept."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import logged_flags, server_log
from kiln.gate.measure.api import Api
from kiln.gate.plan.model import Plan
from kiln.gate.run import logs, shown
from kiln.gate.run.deadline import Deadline
from kiln.gate.run.launchers.base import Launcher
from kiln.gate.side import Side
from kiln.release.weights.listing import Listing
from kiln.system.progress import say

_READY = "Application startup complete."


class NotAsAsked(KilnError):
    """The server runs without some setting or file that its side names."""


@dataclass(frozen=True)
class Log:
    """A server's log as it may be kept, and what was found in it before anything was withheld or masked."""

    kept: str
    faults: list[str] = field(default_factory=list)
    matches: list[str] = field(default_factory=list)  # those of the plan's expected patterns that it has


class Servers:
    def __init__(
        self, launcher: Launcher, plan: Plan, weights: Mapping[str, Listing], deadline: Deadline
    ) -> None:
        """`weights` holds the sides' lists, by digest."""
        self.launcher, self.plan, self._weights = launcher, plan, weights
        self._deadline = deadline
        self.up: Side | None = None
        self.unseen: list[str] = []  # what the server that is up does not show of its launch
        self._measured = False
        self._public_log: str | None = None  # the log as it was before users' requests were sent

    def bring_up(self, side: Side, *, to_measure: bool) -> float | None:
        """The seconds that it took to start, unless it was up.

        Each measurement gets a start of its own, or one lucky start would count as many lucky runs.
        """
        began, starting = time.monotonic(), self.up != side or (to_measure and self._measured)
        if starting:
            self._start(side)
        self._measured |= to_measure
        self.confirm(side)
        if starting:
            self._check_launch(side)
        seconds = time.monotonic() - began
        if starting and side == self.launcher.baseline:
            self._deadline.saw_baseline_load(seconds)
        return round(seconds, 1) if starting else None

    def _start(self, side: Side) -> None:
        launcher = self.launcher
        self.up, self.unseen, self._measured, self._public_log = None, [], False, None
        if launcher.starts_servers:
            say(f"  starting the {side.name}, {side.short_digest}")
        launcher.stop()
        launcher.start(side)
        launcher.wait_until_healthy(
            launcher.url(side), lambda: launcher.identify(side, record=False) is not None
        )
        self.up = side

    def confirm(self, side: Side) -> None:
        url, found = self.launcher.url(side), self.launcher.identify(side)
        if found is None:
            raise ServerFailure("it has exited")
        if found != [side.digest]:
            raise KilnError(
                f"the server at {url} should be the {side.name}, {side.digest}, "
                f"but is {' and '.join(found) or 'of no digest that server.identify prints'}"
            )
        if (status := Api(url).health()) != 200:
            raise ServerFailure(f"/health gives HTTP {status}" if status else "it has stopped answering")

    def forget_if_down(self) -> None:
        if self.up and Api(self.launcher.url(self.up)).health() != 200:
            self.up = None

    def _check_launch(self, side: Side) -> None:
        """A setting that never arrived is a fault of the site's commands, and no verdict on the image."""
        launcher = self.launcher
        asks_vllm = self.plan.server.vllm and not launcher.writes_command_line
        seen = shown.Shown(
            launcher.describe(side),
            Api(launcher.url(side)).call("/v1/models").text,
            logged_flags.read(self.raw_log(side)) if asks_vllm else None,
        )
        others = launcher.candidates if side == launcher.baseline else [launcher.baseline]
        unseen = list(dict.fromkeys(each for other in others for each in shown.unseen(side, other, seen)))
        if needed := [each.what for each in unseen if each.needed]:
            raise NotAsAsked(
                f"the {side.name} does not show {', '.join(needed)}, so measuring it would vouch for "
                f"something else. {launcher.how_to_show}"
            )
        self.unseen = [each.what for each in unseen]
        if side.weights:
            faults = launcher.weight_faults(self._weights[side.weights])
            if faults:
                raise NotAsAsked(f"the {side.name}'s weights are not those that are listed: {faults[0]}")
            if faults is None:
                self.unseen.append("the listed weights")

    def go_private(self, side: Side) -> None:
        """From here until its next start, the server's log may quote the user's own requests."""
        if self._public_log is None:
            self._public_log = self.raw_log(side).rpartition("\n")[0]

    def log(self, side: Side) -> Log:
        raw, public, plan = self.raw_log(side), self._public_log, self.plan.startup
        if not self.launcher.starts_servers:
            # Such a server may have had anyone's requests since it started, an earlier replay's too.
            public = "".join(raw.partition(_READY)[:2]) if _READY in raw else ""
        if public is None:
            public = raw
        elif not raw.startswith(public):  # the log has been rotated
            public = ""
        private, plain = raw[len(public) :], "\n".join(server_log.lines(raw))
        return Log(
            f"{public}\n{logs.withhold(private, plan)}" if private else public,
            logs.faults(public, plan) + logs.faults(private, plan, private=True),
            [each for each in (*plan.expect, *plan.effects.values()) if re.search(each, plain, re.MULTILINE)],
        )

    def raw_log(self, side: Side) -> str:
        printed = self.launcher.logs(side)
        if not printed.ok:
            # Not its output, which may be part of the log.
            raise KilnError(
                f"could not read the {side.name}'s log: the command's status was {printed.status}"
            )
        return printed.output
