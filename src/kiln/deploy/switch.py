"""The part of a deploy during which nothing serves, and the way back from it."""

import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kiln.deploy import identify, questions
from kiln.deploy.identify import Known
from kiln.deploy.lock import Lock, Overtaken
from kiln.deploy.nodes import Node
from kiln.deploy.observed import Observed
from kiln.deploy.outcomes import Outcome, Scribe
from kiln.deploy.waiting import ServerFailure, polling
from kiln.errors import KilnError
from kiln.formats import stopping
from kiln.formats.secrets import mask
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import FAILED, INTERRUPTED
from kiln.system.progress import note, say
from kiln.system.text import duration

# A question to the server lasts this long, and then the runtime is asked whether it still runs.
_SLICE_SECONDS, _LONGEST_SLICE = 2, 10
_COMPLETION_SECONDS = 300
_REPORT_SECONDS = 60
_LOG_LINES = 20
# How much of the old log a rollback saves, and how long it may wait for that.
_SAVED_LINES, _SAVE_SECONDS = 20_000, 5
# Time enough for a server to read and tokenise the requests that it has been sent. A stop would refuse those.
_ADMISSION_SECONDS = 10
# How long the link to the runtime may be down. Without it there is no way back either.
_SILENT_SECONDS = 600
_TRIES = 3

_T = TypeVar("_T")


class _TurnBack(Exception):
    """Somebody no longer wants this release."""


class Switch:
    def __init__(
        self,
        node: Node,
        lock: Lock,
        channel: Channel,
        previous: Known | None,
        scribe: Scribe,
        must_ask_key: bool,
    ) -> None:
        self._node, self._lock, self._channel = node, lock, channel
        self._previous, self._scribe, self._must_ask_key = previous, scribe, must_ask_key
        self._interrupted = threading.Event()

    def confirm(self, seen: Observed) -> Outcome:
        """The release runs already."""
        note(f"{seen.name} is this release already; asking it for a completion")
        self._node.maintain()
        try:
            self._answering(self._node.servers, is_fresh=False, with_key=self._must_ask_key)
            self._patiently(partial(self._node.admit, seen))
        except (ServerFailure, _TurnBack) as failure:
            raise KilnError(
                f"{seen.name} is the pinned release, but {failure}; --restart starts it afresh"
            ) from None
        return self._noted(self._scribe.deployed(seen, changed=False))

    def run(
        self, old: Observed | None, interrupted: threading.Event, *, begin: bool, is_urgent: bool, drain: bool
    ) -> Outcome:
        """Without `begin`, a killed run has started the new server already.

        What `is_urgent` waits neither for the new server to get ready nor for a quiet moment.
        """
        self._interrupted = interrupted
        try:
            if begin and (fault := self._let_go(old, is_urgent, drain)):
                state = f"{old.image if old else 'the old release'} serves on, as it was never stopped"
                return self._noted(self._scribe.returned(FAILED, fault, self._previous, state))
            return self._noted(self._finish(begin))
        except Overtaken as reason:
            return self._scribe.returned(INTERRUPTED, str(reason), None, "that command decides what serves")

    def _let_go(self, old: Observed | None, is_urgent: bool, drain: bool) -> str | None:
        """All that comes before the old server's stop. Returns the new one's fault, if it has shown one."""
        node = self._node
        if old and is_urgent:
            self._save_old_log()
        try:
            if self._patiently(node.start_early) and not is_urgent:
                self._wait_until_ready()
            self._patiently(node.hold)
            if old and old.running and drain:
                self._drain(old, is_urgent)
            self._watch()
        except ServerFailure as failure:
            self._show_log()
            self._patiently(node.call_off)
            return mask(str(failure))
        except (_TurnBack, KilnError) as reason:
            self._patiently(node.call_off)
            raise KilnError(f"the deploy stopped, as {reason}; no server was touched") from None
        self._patiently(
            partial(self._lock.note, pin=self._scribe.entry.identity, stopping=old.id if old else "")
        )
        return None

    def _wait_until_ready(self) -> None:
        limit = self._node.service.load_seconds
        note("the new release is getting ready, while the old one serves")
        for _ in polling(limit):
            self._watch()
            self._patiently(self._lock.require)
            if self._patiently(partial(self._node.is_ready, _SLICE_SECONDS)):
                return
        raise ServerFailure(f"it did not get ready within {limit} s")

    def _finish(self, begin: bool) -> Outcome:
        node, previous = self._node, self._previous
        try:
            if begin:
                note(f"switching to {node.service.image}")
            self._patiently(node.switch if begin else node.carry_on)
            seen = self._answering(node.starting, is_fresh=True, with_key=self._must_ask_key)
            differences = self._patiently(partial(node.differences, node.service, seen))
            if found := [each for each in differences if each.what == "digest"]:
                raise ServerFailure(f"it runs another image ({found[0]})")
            self._patiently(partial(node.admit, seen))
        except Overtaken:
            raise
        except _TurnBack as reason:
            return self._turn_back(INTERRUPTED, str(reason))
        except Exception as failure:  # whatever it was, the site needs a server
            return self._turn_back(FAILED, mask(str(failure)))
        try:
            self._patiently(partial(node.settle, previous.service if previous else None))
        except (KilnError, ServerFailure) as error:
            note(f"warning: the release serves, but the previous one was not put aside: {error}")
        return self._scribe.deployed(seen, changed=True)

    def _noted(self, outcome: Outcome) -> Outcome:
        """Tell the runtime which line of the ledger it has seen, so that an older copy can be known."""
        with suppress(KilnError, OSError, Overtaken):
            self._lock.note(pin=self._scribe.pinned().identity)
        return outcome

    def _patiently(self, step: Callable[[], _T]) -> _T:
        """Every step can be repeated. A failure counts only if the runtime can be reached right after it."""
        failures, told = 0, False
        for _ in polling(_SILENT_SECONDS):
            with suppress(KilnError):
                return step()
            try:
                self._lock.require()
                failures += 1
            except KilnError as error:
                if not told:
                    note(f"waiting up to {_SILENT_SECONDS} s for the runtime: {error}")
                told = True
            if failures == _TRIES - 1:
                break
        return step()

    def _watch(self) -> None:
        if self._interrupted.is_set():
            raise _TurnBack("it was interrupted")
        if self._scribe.pin_has_moved():
            raise _TurnBack("the channel was moved meanwhile")

    def _ask(self, seen: Observed, question: str, seconds: float) -> str | None:
        """The server's fault, if any. A server that hangs must not keep Ctrl-C or a rollback waiting."""
        answer: Future[str | None] = Future()

        def ask() -> None:
            try:
                python = partial(self._node.python_in, seen.name)
                answer.set_result(questions.server_fault(python, seen.flags, question, seconds))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        while not wait([answer], 1).done:
            self._watch()
        return answer.result()

    def _drain(self, old: Observed, is_urgent: bool) -> None:
        """A server with no proxy takes requests meanwhile. kiln's images finish theirs as they stop."""
        has_proxy = self._patiently(partial(self._node.proxy_of, old))
        need_not_finish = is_urgent or stopping.drain_seconds(old.flags)
        if need_not_finish and not has_proxy:
            return
        question = "unconnected" if has_proxy else "idle"
        limit = _ADMISSION_SECONDS if need_not_finish else stopping.STOP_SECONDS
        deadline, told = time.monotonic() + limit, False
        with suppress(KilnError):  # it cannot be asked, and so cannot be waited for
            while fault := self._patiently(partial(self._ask, old, question, _SLICE_SECONDS if told else 0)):
                if time.monotonic() > deadline:
                    note(f"stopping {old.name} without waiting for its requests: {fault}")
                    return
                if not told:
                    note(f"waiting up to {limit} s for the requests of {old.name}: {fault}")
                told = True

    def _answering(self, find: Callable[[], list[Observed]], *, is_fresh: bool, with_key: bool) -> Observed:
        """Wait for health and one completion from each replica. One that `is_fresh` has never restarted."""
        began = told = time.monotonic()
        limit, fault = self._node.service.load_seconds, "it has not been started"
        restarts: dict[str, int] = {}
        answered: set[str] = set()
        while (now := time.monotonic()) - began < limit:
            self._watch()
            self._patiently(self._lock.require)
            servers = self._patiently(find)
            for seen in servers:
                if not seen.running or seen.restarts > restarts.setdefault(
                    seen.name, 0 if is_fresh else seen.restarts
                ):
                    raise ServerFailure(f"it {'exited' if seen.running else seen.state} while starting")
                if seen.name not in answered:
                    seconds = min(_SLICE_SECONDS + (now - began) / 20, _LONGEST_SLICE)
                    if not (fault := self._unreadiness(seen, seconds, with_key) or ""):
                        answered.add(seen.name)
                        began = time.monotonic()
            if sum(seen.name in answered for seen in servers) >= self._node.replicas:
                return servers[-1]
            if now - told > _REPORT_SECONDS:
                note(f"still waiting after {duration(now - began)}: {fault or 'for the next replica'}")
                told = now
            time.sleep(0.3)
        raise ServerFailure(f"it was not healthy within {limit} s: {fault or 'a replica never started'}")

    def _unreadiness(self, seen: Observed, seconds: float, with_key: bool) -> str | None:
        try:
            if fault := self._ask(seen, "health", seconds):
                return fault
            fault = self._ask(seen, "completion", min(_COMPLETION_SECONDS, self._node.service.load_seconds))
            if with_key and not fault:
                fault = self._ask(seen, "refusal", _LONGEST_SLICE)
            if fault:
                raise ServerFailure(f"it is healthy, yet {fault}")
        except KilnError as error:  # the link has dropped, or the container has just exited
            return str(error)
        return None

    def _show_log(self) -> None:
        with suppress(KilnError, OSError):
            if log := mask(self._node.log()).strip():
                # The container is about to go, and vLLM's first error is far above its last.
                say("\n".join(["the end of its log:", *log.splitlines()[-_LOG_LINES:]]))
                note(f"all of the log is in {_saved(f'{self._node.service.name}-failed-', log)}")

    def _save_old_log(self) -> None:
        """It may show why the release is rolled back, and it goes with its container."""
        node = self._node
        try:
            if words := node.log_words([f"--tail={_SAVED_LINES}"]):
                log = node.client.must(*words, timeout=_SAVE_SECONDS, record=False).output
                path = _saved(f"{node.service.name}-rolled-back-", mask(log).strip())
                note(f"the log of the release that is rolled back is in {path}")
        except (KilnError, OSError) as error:
            note(f"warning: the log of the release that is rolled back was not saved: {error}")

    def _turn_back(self, outcome: str, fault: str) -> Outcome:
        node, previous = self._node, self._previous
        self._patiently(self._lock.require)
        self._interrupted = threading.Event()  # a second Ctrl-C must not stop the way back
        if outcome == FAILED:
            self._show_log()
        note(f"{fault}; bringing the old release back")
        try:
            if not self._patiently(partial(node.bring_back, previous.service if previous else None)):
                return self._scribe.lost(outcome, fault, "there is no old release to bring back")
            self._patiently(partial(self._lock.note, stopping=""))
            seen = self._answering(partial(node.starting, old=True), is_fresh=False, with_key=False)
            self._patiently(partial(node.admit, seen))
            previous = self._patiently(partial(identify.recognise, self._channel, node, seen))
        except _TurnBack:  # whoever moved the channel may not deploy it soon, so no request is held for that
            self._patiently(node.call_off)
            return self._scribe.returned(outcome, fault, None, "the old release is starting again")
        except (KilnError, ServerFailure) as failure:
            return self._scribe.lost(
                outcome, fault, f"the old release did not come back either: {mask(str(failure))}"
            )
        return self._scribe.returned(outcome, fault, previous, f"{seen.image} answers again")


def _saved(prefix: str, log: str) -> str:
    """The path of a new file that holds the log, and that only its owner can read."""
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix=prefix, suffix=".log", delete=False
    ) as file:
        file.write(f"{log}\n")
    return file.name
