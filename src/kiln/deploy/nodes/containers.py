"""Docker and podman.

The new container is NAME.next until it has answered. The old one is only stopped, so that it can come back
exactly as it was. It then stays as NAME.previous, and no `image prune` takes a container's image.
"""

import os
import secrets
from dataclasses import replace
from pathlib import Path

from kiln.deploy import loading
from kiln.deploy.client import Said
from kiln.deploy.engine import Engine
from kiln.deploy.nodes.base import Node
from kiln.deploy.observed import Difference, Observed
from kiln.deploy.render import Service, spec
from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats.secrets import API_KEY
from kiln.system.progress import note

_EVERYWHERE = {"0.0.0.0", "::"}


class Containers(Node):
    keeps_the_old = True

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self.engine = Engine(
            "podman" if service.site.runtime == "podman" else "docker", host=service.site.host
        )
        # No channel's container has a dot in its name.
        self.name = service.name
        self.next, self.previous = f"{self.name}.next", f"{self.name}.previous"
        self.inherited: dict[str, str] = {}
        self._is_staged = False

    def serving(self) -> Observed | None:
        arriving = self.engine.inspect(self.next)
        return arriving if arriving and arriving.running else self.engine.inspect(self.name)

    def strangers(self) -> list[Observed]:
        image = self.engine.image_id(self.service.image)
        return [
            seen
            for seen in self.engine.running()
            if seen.name not in (self.name, self.next)
            and (
                self._holds_the_address(seen)
                or seen.name == f"{self.name}.gate"
                or (seen.image_id == image and seen.published and spec.CHANNEL_LABEL not in seen.labels)
            )
        ]

    def _holds_the_address(self, seen: Observed) -> bool:
        bind = self.service.bind
        return any(
            port == self.service.port and (host == bind or {host, bind} & _EVERYWHERE)
            for host, port in seen.published
        )

    def require_room(self, replace: str | None) -> None:
        for seen in self.strangers():
            if seen.name == f"{self.name}.gate":
                raise KilnError(f"`kiln gate` has the GPUs, in {seen.name}; interrupt it first")
            if seen.name != replace and self._holds_the_address(seen):
                raise KilnError(
                    f"the container {seen.name} holds port {self.service.port}, and is not {self.name}. "
                    f"Add --replace {seen.name} to take over from it, or choose another --port"
                )
        if replace in (None, self.name):
            return
        ours, named = self.serving(), self.engine.inspect(replace)
        if named and ours and ours.running:
            raise KilnError(f"both {replace} and {ours.name} are there; stop the one that should not serve")
        if not (named or ours):  # with `ours`, an earlier run has taken it over
            raise KilnError(f"there is no container {replace} to replace")

    def take_over(self, name: str) -> None:
        if name != self.name and self.engine.inspect(name):
            self.engine.remove(self.name)
            self.engine.rename(name, self.name)

    def differences(self, service: Service, seen: Observed) -> list[Difference]:
        return self.engine.differences(service, seen)

    def fetch(self, *, offline: bool, bundle: Path | None, config: str | None) -> None:
        image = self.service.image
        if self.engine.image_id(image) is None:
            if bundle:
                loading.load(self.engine, bundle, image)
            elif offline:
                raise KilnError(
                    f"this node has no copy of {image}; bring one with --bundle FILE, or leave out --offline"
                )
            else:
                note(f"pulling {image}")
                try:
                    self.engine.pull(image)
                except KilnError as error:
                    raise KilnError(
                        f"{error}\nWith no registry, --bundle FILE loads what `kiln export` wrote"
                    ) from error
        # An image's id is its config's digest, or in Docker's containerd store its manifest's.
        found = f"sha256:{self.engine.image_id(image)}"
        if config and found not in (config, image.digest):
            raise KilnError(
                f"{self.service.image_name} on this node is another image, {found}; remove that tag"
            )

    def python_beside(self, args: list[str], seconds: float | None) -> Said:
        name = f"{self.name}.check-{secrets.token_hex(4)}"
        command = self.engine.job(self.service, name, "python3", args)
        try:
            return self.engine.client.call(*command[len(self.engine.client.command) :], timeout=seconds)
        finally:
            self.engine.remove(name)

    def python_in(self, name: str, args: list[str], seconds: float | None) -> Said:
        return self.engine.python_in(name, args, seconds)

    def is_on_trial(self, seen: Observed, *, recorded: bool) -> bool:
        return seen.name == self.next

    def inherit_key(self, old: Observed | None) -> None:
        """Whoever rolls back at night may not have the key in their shell. The server must still ask it."""
        if old and old.env.get(API_KEY) and API_KEY not in os.environ:
            note(f"{API_KEY} is not set here, so the new server keeps the old one's")
            self.inherited = {API_KEY: old.env[API_KEY]}

    def stage(self, old: Observed | None) -> None:
        self.inherit_key(old)
        if not (old and old.name == self.next):
            self._create()

    def _create(self) -> None:
        self.engine.remove(self.next)
        self.engine.create(
            replace(self.service, name=self.next, cache=self.service.cache_volume), self.inherited
        )
        self._is_staged = True

    def switch(self) -> None:
        if not self._is_staged:  # a killed run's container has the name, and may be serving
            self.engine.stop(self.next)
            self._create()
        self.engine.stop(self.name)
        self.engine.start(self.next)

    def starting(self, *, old: bool = False) -> Observed | None:
        if seen := self.engine.inspect(self.name if old else self.next):
            return seen
        raise ServerFailure("its container has been removed")

    def log(self) -> str:
        said = self.engine.logs(self.next)
        return said.output if said.ok else ""

    def settle(self, previous: Service | None) -> None:
        old = self.engine.inspect(self.name)
        if old and old.image_id == self.engine.image_id(self.service.image):
            self.engine.remove(self.name)  # new settings alone must not let go of the image before
        elif old:
            self.engine.remove(self.previous)
            self.engine.rename(self.name, self.previous)
        self.engine.rename(self.next, self.name)

    def bring_back(self, previous: Service | None) -> bool:
        self.engine.remove(self.next)
        if self.engine.inspect(self.name):
            self.engine.start(self.name)
        elif previous:  # it was started with --rm, or somebody has removed it
            self.engine.create(previous, self.inherited)
            self.engine.start(self.name)
        else:
            return False
        return True
