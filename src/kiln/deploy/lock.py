"""One kiln at a time for each channel. The lock is a lease that the runtime keeps, so every machine sees it.

A forked process renews the lease until a pipe closes, and then gives it up. The kernel closes that pipe when
the holder and all of its forks have ended, however they ended. No two machines' clocks are compared.
"""

import json
import os
import secrets
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import NoReturn, Protocol

from kiln.deploy.waiting import polling
from kiln.errors import KilnError
from kiln.formats import schema
from kiln.release.ledger.entries import author
from kiln.system.progress import note

SCHEMA = 1
GATE = "gate"
RENEW_SECONDS, LEASE_SECONDS = 10, 45
# A holder that has been overtaken, or has ended, may have one command under way.
_HANDOVER_SECONDS = 1.5


class Overtaken(Exception):
    """Another kiln has the lock, and with it the duty to leave a server running."""


@dataclass(frozen=True)
class State:
    holder: str = ""  # a random token; empty when the lock is free
    command: str = ""
    who: str = ""
    keeper: str = ""  # the process that renews it: see `_place`
    target: str = ""  # the `identity` of the ledger line that the holder deploys
    # These two outlast the holder.
    pin: str = ""  # the `identity` of the last ledger line that was acted on here
    stopping: str = ""  # a container that was told to stop. It may look alive while its requests finish

    def encode(self) -> str:
        return json.dumps({"schema": SCHEMA, **asdict(self)})

    @staticmethod
    def decode(text: str) -> "State":
        stored = schema.versioned(text.encode(), "the runtime's deploy lock", SCHEMA)
        return State(**{field.name: str(stored.get(field.name, "")) for field in fields(State)})


class Store(Protocol):
    def read(self) -> tuple[str | None, State]:
        """The state and its version, which is None if the runtime has no state."""

    def swap(self, version: str | None, state: State) -> bool:
        """Store the state, unless that version is no longer the newest."""


@dataclass(frozen=True)
class Lock:
    store: Store
    token: str

    def require(self) -> State:
        """Raises Overtaken unless the lock is still ours."""
        return self._ours(*self.store.read())

    def note(self, **changes: str) -> None:
        """Make these changes to the state. With none, renew the lease."""
        for _ in polling(LEASE_SECONDS):
            version, state = self.store.read()
            wanted = replace(self._ours(version, state), **changes)
            if (changes and wanted == state) or self.store.swap(version, wanted):
                return
        raise KilnError("the runtime does not keep what kiln writes to its deploy lock")

    def _ours(self, version: str | None, state: State) -> State:
        if version is None:  # somebody has pruned it
            return State(holder=self.token)
        if state.holder != self.token:
            raise Overtaken(f"{state.who}'s `kiln {state.command}` has taken over")
        return state


@contextmanager
def held(
    store: Store, command: str, *, target: str = "", overtakes: Callable[[State], bool] = lambda state: False
) -> Iterator[Lock]:
    """Wait for the lock, or take it from a holder that this command `overtakes`. Refuse if a gate has it."""
    lock, who = Lock(store, secrets.token_hex(8)), author()
    reader, writer = os.pipe()
    if (keeper := os.fork()) == 0:
        _keep(lock, reader)
    os.close(reader)
    interrupted = False
    try:
        ours = State(lock.token, command, who, f"{_place()} {keeper}", target)
        _acquire(store, ours, overtakes)
        yield lock
    except KeyboardInterrupt:
        interrupted = True  # a fork may still be at work, and the keeper waits for it
        raise
    finally:
        os.close(writer)
        if not interrupted:
            os.waitpid(keeper, 0)


def _acquire(store: Store, ours: State, overtakes: Callable[[State], bool]) -> None:
    first_seen: dict[str | None, float] = {}
    told = False
    for _ in polling(float("inf")):
        version, state = store.read()
        unrenewed = time.monotonic() - first_seen.setdefault(version, time.monotonic())
        lives = _lives(state.keeper)
        is_held = bool(state.holder) and lives is not False and unrenewed < LEASE_SECONDS
        if (
            is_held
            and state.command == GATE
            and (len(first_seen) > 1 or (lives and unrenewed > _HANDOVER_SECONDS))
        ):
            raise KilnError(f"{state.who}'s `kiln gate` has the GPUs; interrupt it first")
        if is_held and (state.command == GATE or not overtakes(state)):
            if not told:
                note(f"waiting for {state.who}'s `kiln {state.command}`")
            told = True
        elif store.swap(version, replace(ours, pin=state.pin, stopping=state.stopping)):
            if is_held:
                note(f"taking over from {state.who}'s `kiln {state.command}`")
                time.sleep(_HANDOVER_SECONDS)
            return


def _place() -> str:
    """Equal for two processes that mean the same by a process id."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _lives(keeper: str) -> bool | None:
    """None for a process of another machine, of which only its lease tells."""
    place, _, number = keeper.partition(" ")
    if place != _place():
        return None
    try:
        os.kill(int(number), 0)
        return Path(f"/proc/{number}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except ProcessLookupError:
        return False
    except OSError:  # another user's
        return True


def _keep(lock: Lock, reader: int) -> NoReturn:
    try:
        os.setsid()
        for ending in (signal.SIGINT, signal.SIGHUP):
            signal.signal(ending, signal.SIG_IGN)
        os.dup2(reader, 0)
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(nowhere, descriptor)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        while not select.select([0], [], [], RENEW_SECONDS)[0]:
            with suppress(KilnError, Overtaken):
                lock.note()
        lock.note(holder="")
    finally:
        os._exit(0)  # never back into the parent's code
