"""A step is one piece of work on one side. It is the unit of evidence, and of resuming."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats.secrets import mask
from kiln.gate.evidence import DONE, Evidence, Folder, Records
from kiln.gate.measure.api import Api
from kiln.gate.plan.model import Plan
from kiln.gate.run.launchers.base import Launcher
from kiln.gate.run.servers import Log, Servers
from kiln.gate.side import CANDIDATE, Side
from kiln.release.ledger.entries import now
from kiln.system.progress import say

LOG = "server.log"
_MOST_FAULTS = 20


class CandidateFailed(Exception):
    """The candidate's server failed. The step's folder says how, and the gate goes no further."""


@dataclass
class Step:
    side: Side
    folder: Folder
    plan: Plan
    servers: Servers

    @property
    def launcher(self) -> Launcher:
        return self.servers.launcher

    @property
    def api(self) -> Api:
        return Api(self.launcher.url(self.side), self.plan.server.work_timeout_s)

    @cached_property
    def model(self) -> dict[str, str]:
        """The served model's entry, with its name as `id` and, from vLLM, its folder as `root`."""
        reply = self.api.call("/v1/models")
        if reply.status in (401, 403):
            raise KilnError(f"{self.api.url} wants an API key; put it in the variable VLLM_API_KEY")
        match reply.json():
            case {"data": [{"id": str()} as model, *_]}:
                return {key: value for key, value in model.items() if isinstance(value, str)}
        raise ServerFailure(f"/v1/models names no model: {reply.describe()}")

    @contextmanager
    def metered(self, name: str) -> Iterator[None]:
        """Keep /metrics from before and after the block, for `metrics.Gain`."""
        self._scrape(f"{name}.before.prom")
        yield
        self._scrape(f"{name}.after.prom")

    def _scrape(self, name: str) -> None:
        reply = self.api.call("/metrics")
        if reply.status != 200 and self.plan.server.vllm:
            raise ServerFailure(f"/metrics gives {reply.describe()}")
        self.folder.write_text(name, reply.text if reply.status == 200 else "")


@dataclass(frozen=True)
class Task:
    """A step that is still to be done."""

    name: str
    side: Side
    work: Callable[[Step], None]
    timed: bool = False  # it needs a start that no other timed step has had
    private: bool = False  # it sends users' text
    optional: bool = False  # its failure is noted, and decides nothing
    own_faults: tuple[type[KilnError], ...] = ()  # errors that fail this side, and do not stop the run


@dataclass
class Run:
    """One candidate's way through the gates."""

    evidence: Evidence
    candidate: Side
    plan: Plan  # as the user wrote it; the copy in the evidence has its keys masked
    inputs: Mapping[str, Sequence[Any]]  # what each gate sends, as it was read before the run
    servers: Servers
    hopeless: Callable[[], bool]  # whether the candidate has failed in a way that no more measuring can mend
    errands: list[Task] = field(default_factory=list)  # later gates' steps, which may use an earlier start

    @property
    def baseline(self) -> Side:
        return self.servers.launcher.baseline

    def do(self, task: Task) -> None:
        perform(task, self.evidence, self.servers)
        if self.evidence.step(task.name)["failure"] and not task.optional:
            raise CandidateFailed

    def run_an_errand(self) -> None:
        """One for each start, so that what a side does twice meets the luck of two starts."""
        for task in self.errands:
            if task.side == self.servers.up and not (self.evidence / task.name).has(DONE):
                self.do(task)
                return


def perform(task: Task, records: Records, servers: Servers) -> None:
    """Do the work on a healthy server, unless an earlier attempt has."""
    folder = records / task.name
    if not folder.has(DONE):
        _set_aside(records, folder, task.name)
        say(task.name)
        _attempt(task, folder, servers)


def _attempt(task: Task, folder: Folder, servers: Servers) -> None:
    side, began, clock = task.side, now(), time.monotonic()
    failure, load_s = None, None
    try:
        load_s = servers.bring_up(side, to_measure=task.timed)
        if task.private:
            servers.go_private(side)
        task.work(Step(side, folder, servers.plan, servers))
        servers.confirm(side)
    except (ServerFailure, KilnError) as error:
        if not (task.optional or isinstance(error, (ServerFailure, *task.own_faults))):
            raise
        failure = str(error)
    try:
        log = servers.log(side)
    except KilnError as error:
        if not failure:
            raise
        log = Log(f"{error}\n")
    folder.write_text(LOG, log.kept)
    if failure and task.optional:
        say(f"  {task.name} was not recorded: {mask(failure)}")
        servers.forget_if_down()
    elif failure and side.role != CANDIDATE:
        raise KilnError(
            f"the baseline failed, which says nothing of the candidate: {mask(failure)}. "
            f"See {folder.path / LOG}, then run the command again to resume"
        )
    facts = {
        "role": side.role,
        "digest": side.digest,
        "began": began,
        "ended": now(),
        "failure": failure,
        "load_s": load_s,
        "work_s": round(time.monotonic() - clock - (load_s or 0), 1),
        "faults": log.faults[:_MOST_FAULTS],
        "matches": log.matches,
        "unseen": servers.unseen,
    }
    folder.write_json(DONE, facts)


def _set_aside(records: Records, folder: Folder, name: str) -> None:
    """What an interrupted step left is kept for the reviewer, but never judged."""
    if folder.path.exists():
        aside = records.path / "interrupted"
        aside.mkdir(exist_ok=True)
        folder.path.rename(aside / f"{len(list(aside.iterdir())) + 1}-{name.replace('/', '-')}")
