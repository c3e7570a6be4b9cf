"""What a rollout asks of a runtime.

A node keeps nothing between runs. All that a killed run got done can be read from the runtime, so the
next run carries on from there.
"""

from abc import ABC, abstractmethod
from pathlib import Path

from kiln.deploy.client import Client
from kiln.deploy.lock import Lock, Store
from kiln.deploy.observed import Difference, Observed
from kiln.deploy.render import Service
from kiln.system.programs import Finished


class Node(ABC):
    # Whether the old server is kept as it was, and not made again from the ledger.
    keeps_the_old = False
    source_of_values = "here"  # where the secrets come from, for a message
    client: Client

    def __init__(self, service: Service) -> None:
        self.service = service
        self.values: dict[str, str] = {}  # for the variables that the service only names

    @property
    def replicas(self) -> int:
        return 1

    @abstractmethod
    def lock_store(self) -> Store: ...

    def guard(self, lock: Lock) -> None:
        """From now on, change nothing once the lock has been taken over."""
        self.client.guard = lock.require

    @abstractmethod
    def offered_values(self) -> dict[str, str]:
        """What a new server would get now for the variables that the site passes by reference."""

    @abstractmethod
    def held_values(self, seen: Observed | None) -> dict[str, str]:
        """What the old server has for them."""

    def how_to_set(self, name: str) -> str:
        return f"Export {name} where you deploy"

    @abstractmethod
    def serving(self) -> Observed | None:
        """The channel's server, running or not."""

    def servers(self) -> list[Observed]:
        """All of its replicas."""
        return [seen] if (seen := self.serving()) else []

    def faults(self, seen: Observed) -> list[Difference]:
        """What is amiss around the server."""
        return []

    @abstractmethod
    def proxy_of(self, seen: Observed) -> str | None:
        """The name of the proxy that this server is behind."""

    def lacks_proxy(self, seen: Observed) -> bool:
        """Whether it takes a restart to put this server behind the proxy."""
        return False

    @abstractmethod
    def fetch_proxy(self, *, offline: bool, is_urgent: bool) -> None:
        """Get the proxy's image onto the node. What `is_urgent` goes on without one."""

    @abstractmethod
    def hold(self) -> None:
        """Make new requests wait, if there is a proxy."""

    @abstractmethod
    def admit(self, seen: Observed) -> None:
        """This server is accepted, so give it the clients' requests."""

    def strangers(self) -> list[Observed]:
        """Other running containers that hold the service's address, or are servers of its image."""
        return []

    def require_room(self, replace: str | None) -> None:  # noqa: B027 (a scheduler finds its own)
        """Refuse now if the server could not start for another's being there."""

    def take_over(self, name: str) -> None:  # noqa: B027
        """Make this container the channel's server."""

    @abstractmethod
    def differences(self, service: Service, seen: Observed) -> list[Difference]: ...

    @abstractmethod
    def fetch(self, *, offline: bool, bundle: Path | None, config: str | None) -> None:
        """Get the image onto the node. `config` is the id that a loaded image must have."""

    @abstractmethod
    def python_beside(self, args: list[str], seconds: float | None) -> Finished:
        """Run the new image's Python with the new weights, while the old release serves."""

    @abstractmethod
    def python_in(self, name: str, args: list[str], seconds: float | None) -> Finished: ...

    def is_on_trial(self, seen: Observed, *, recorded: bool) -> bool:
        """Whether a killed run started this server. `recorded`: the ledger says that it came up."""
        return not recorded

    @abstractmethod
    def stage(self, old: Observed | None) -> None:
        """All that can be done, or can go wrong, before the old server stops."""

    def start_early(self) -> bool:
        """Start the new server beside the old one, if it can wait there without the GPUs."""
        return False

    def is_ready(self, seconds: float) -> bool:
        """Whether that server lacks only the GPUs, by then. ServerFailure if it has ended."""
        return True

    @abstractmethod
    def call_off(self) -> None:
        """There will be no new server, so requests go to the old one as soon as it is healthy."""

    @abstractmethod
    def switch(self) -> None:
        """Stop the old server and start the new one."""

    def carry_on(self) -> None:  # noqa: B027
        """Do what a killed `switch` may have left undone, although the new server runs."""

    @abstractmethod
    def starting(self, *, old: bool = False) -> list[Observed]:
        """The servers that have begun to start, so far. ServerFailure if one never will."""

    @abstractmethod
    def log(self) -> str:
        """The new server's log."""

    @abstractmethod
    def log_words(self, options: list[str]) -> list[str] | None:
        """The client's arguments that print the server's log. None if there is no server."""

    @abstractmethod
    def halt(self) -> None:
        """Stop the server, so that only a deploy starts it again."""

    @abstractmethod
    def maintain(self) -> None:
        """The right release runs. Put right whatever else needs no restart."""

    @abstractmethod
    def settle(self, previous: Service | None) -> None:
        """The new server is good. Keep the previous release's image on the node."""

    @abstractmethod
    def bring_back(self, previous: Service | None) -> bool:
        """Start the old server in the new one's place. False if there was none."""
