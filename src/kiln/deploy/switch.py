"""The part of a deploy during which nothing serves, and the way back from it."""

import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kiln.deploy import identify, questions
from kiln.deploy.identify import Known
from kiln.deploy.nodes import Node
from kiln.deploy.observed import Observed
from kiln.deploy.outcomes import Outcome, Scribe
from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import stopping
from kiln.formats.secrets import mask
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import FAILED, INTERRUPTED
from kiln.system.progress import note, say
from kiln.system.text import duration

# A question to the server lasts this long, and Ctrl-C is noticed between two.
_SLICE_SECONDS, _LONGEST_SLICE = 2, 10
_COMPLETION_SECONDS = 300
_REPORT_SECONDS = 60
_LOG_LINES = 20
_DRAIN_SECONDS = stopping.STOP_SECONDS
# A client that fails once, as over a poor link, is no reason to give up a model that is half loaded.
_SILENT_SECONDS = 60


class _TurnBack(Exception):
    """Somebody no longer wants this release."""


class Switch:
    def __init__(self, node: Node, channel: Channel, previous: Known | None, scribe: Scribe) -> None:
        self._node, self._channel, self._previous, self._scribe = node, channel, previous, scribe

    def confirm(self, seen: Observed) -> Outcome:
        """The release runs already."""
        note(f"{seen.name} is this release already; asking it for a completion")
        try:
            self._answering(self._node.serving, self._watch, restarts=seen.restarts)
        except (ServerFailure, _TurnBack) as failure:
            raise KilnError(
                f"{seen.name} is the pinned release, but {failure}; --restart starts it afresh"
            ) from None
        return self._scribe.deployed(seen, changed=False)

    def replace(self, old: Observed | None, interrupted: threading.Event) -> Outcome:
        if old and old.running:
            self._drain(old, interrupted)
        try:
            self._watch(interrupted)
        except _TurnBack as reason:
            raise KilnError(f"the deploy stopped, as {reason}; no server was touched") from None
        return self.finish(interrupted, begin=True)

    def finish(self, interrupted: threading.Event, *, begin: bool = False) -> Outcome:
        node, previous = self._node, self._previous
        try:
            if begin:
                note(f"switching to {node.service.image}")
                node.switch()
            seen = self._answering(node.starting, partial(self._watch, interrupted))
            if found := [each for each in node.differences(node.service, seen) if each.what == "digest"]:
                raise ServerFailure(f"it runs another image ({found[0]})")
        except _TurnBack as reason:
            return self._turn_back(INTERRUPTED, str(reason))
        except Exception as failure:  # whatever it was, the site needs a server
            return self._turn_back(FAILED, mask(str(failure)))
        try:
            node.settle(previous.service if previous else None)
        except (KilnError, ServerFailure) as error:
            note(f"warning: the release serves, but the previous one was not put aside: {error}")
        return self._scribe.deployed(seen, changed=True)

    def _watch(self, interrupted: threading.Event | None = None) -> None:
        if interrupted and interrupted.is_set():
            raise _TurnBack("it was interrupted")
        if self._scribe.pin_has_moved():
            raise _TurnBack("the channel was moved meanwhile")

    def _drain(self, old: Observed, interrupted: threading.Event) -> None:
        """The server goes on taking requests meanwhile, so this is no time without service."""
        python, deadline = partial(self._node.python_in, old.name), time.monotonic() + _DRAIN_SECONDS
        told = False
        while fault := questions.server_fault(python, old.args, "idle", _SLICE_SECONDS if told else 0):
            if interrupted.is_set():
                return
            if not fault.endswith("in flight") or time.monotonic() > deadline:
                note(f"stopping {old.name} without waiting for its requests: {fault}")
                return
            if not told:
                note(f"waiting up to {_DRAIN_SECONDS} s for the requests of {old.name}: {fault}")
                told = True

    def _answering(
        self, find: Callable[[], Observed | None], watch: Callable[[], None], restarts: int | None = 0
    ) -> Observed:
        """Wait for health and one completion. `restarts` are those that it has had; None if not known."""
        began = heard = told = time.monotonic()
        limit, fault = self._node.service.load_seconds, "it has not been started"
        while (now := time.monotonic()) - began < limit:
            watch()
            try:
                seen, heard = find(), now
            except KilnError:
                if now - heard > _SILENT_SECONDS:
                    raise
                seen = None
            if seen:
                restarts = seen.restarts if restarts is None else restarts
                if not seen.running or seen.restarts > restarts:
                    raise ServerFailure(f"it {'exited' if seen.running else seen.state} while starting")
                ask = partial(questions.server_fault, partial(self._node.python_in, seen.name), seen.args)
                seconds = min(_SLICE_SECONDS + (now - began) / 20, _LONGEST_SLICE)
                if not (fault := ask("health", seconds) or ""):
                    if refusal := ask("completion", min(_COMPLETION_SECONDS, limit)):
                        raise ServerFailure(f"it is healthy, yet {refusal}")
                    return seen
            if now - told > _REPORT_SECONDS:
                note(f"still waiting after {duration(now - began)}: {fault}")
                told = now
            time.sleep(0.3)
        raise ServerFailure(f"it was not healthy within {limit} s: {fault}")

    def _turn_back(self, outcome: str, fault: str) -> Outcome:
        node, previous = self._node, self._previous
        with suppress(KilnError, OSError):
            if outcome == FAILED and (log := mask(node.log()).strip()):
                _keep_log(node.service.name, log)
        note(f"{fault}; bringing the old release back")
        try:
            if not node.bring_back(previous.service if previous else None):
                return self._scribe.lost(outcome, fault, "there is no old release to bring back")
            if self._scribe.pin_has_moved():  # whoever moved it is waiting for the lock
                return self._scribe.returned(outcome, fault, None, "the old release is starting again")
            seen = self._answering(
                partial(node.starting, old=True), partial(self._watch, None), restarts=None
            )
            previous = identify.recognise(self._channel, node, seen)
        except _TurnBack:
            return self._scribe.returned(outcome, fault, None, "the old release is starting again")
        except (KilnError, ServerFailure) as failure:
            return self._scribe.lost(
                outcome, fault, f"the old release did not come back either: {mask(str(failure))}"
            )
        return self._scribe.returned(outcome, fault, previous, f"{seen.image} answers again")


def _keep_log(name: str, log: str) -> None:
    """The container is about to go, and vLLM's first error is far above its last."""
    say("\n".join(["the end of its log:", *log.splitlines()[-_LOG_LINES:]]))
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix=f"{name}-failed-", suffix=".log", delete=False
    ) as file:
        file.write(f"{log}\n")
    note(f"all of the log is in {file.name}")
