"""Docker Compose. It replaces the project's one container, so the way back is made again from the ledger."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace

from kiln.deploy.client import QUERY_SECONDS, Client
from kiln.deploy.nodes.containers import Containers
from kiln.deploy.observed import Observed
from kiln.deploy.render import Service, compose, spec
from kiln.deploy.render.yaml import dump
from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.formats.secrets import API_KEY
from kiln.system.programs import Finished

_PROJECT = "com.docker.compose.project"


class Compose(Containers):
    keeps_the_old = False

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self.on_trial = self.name
        self._old_values: dict[str, str] = {}
        self._took_over = False  # from a container that Compose did not make

    def _compose(self, project: Json, values: Mapping[str, str], *words: str) -> Finished:
        client, env = Client([*self.engine.client.command, "compose"]), dict(values)
        if shutil.which("docker-compose") and not client.call("version").ok:
            client = Client(["docker-compose"])
            if host := self.service.site.host:
                env["DOCKER_HOST" if "://" in host else "DOCKER_CONTEXT"] = host
        # As if the file had been saved here, so that a patch's relative paths and .env are found.
        # Only the flag outranks COMPOSE_PROJECT_NAME.
        where = ["--file=-", f"--project-directory={os.curdir}", f"--project-name={self.name}"]
        seconds = self.service.stop_seconds + QUERY_SECONDS
        said = client.feed(dump(project), *where, *words, timeout=seconds, env=env)
        if not said.ok:
            self.engine.require()  # a link that has dropped is no fault of the release
            raise ServerFailure(client.failure(words[0], said))
        return said

    def _up(self, service: Service, values: Mapping[str, str]) -> None:
        # Compose would stop it too, but then go on to start a release that has been overtaken meanwhile.
        self.engine.stop(self.name)
        old = self.engine.inspect(self.name)
        if old and old.labels.get(_PROJECT) != self.name:  # Compose would refuse the name
            self.engine.remove(self.replaced)
            self.engine.rename(self.name, self.replaced)
        if not service.route:
            self.proxy.remove()
        self.engine.client.guard()
        self._compose(
            compose.project(self.engine.as_held(service)), values, "up", "--detach", "--force-recreate"
        )

    def offered_values(self) -> dict[str, str]:
        """What Compose itself makes of the shell, of .env and of a patch's `env_file`."""
        project = compose.project(replace(self.service, absent=frozenset([API_KEY])))
        server = project["services"].setdefault("vllm", {})
        server.setdefault("environment", {})
        names = [name for name, value in server["environment"].items() if value is None]
        # A name with no value would hide what an `env_file` gives it, so it is looked up under another.
        server["environment"] = {
            name: value for name, value in server["environment"].items() if name not in names
        }
        server["environment"] |= {f"KILN_OFFERED_{name}": f"${{{name}+=}}${{{name}-}}" for name in names}
        try:
            said = self._compose(project, {}, "config", "--format=json")
        except ServerFailure as failure:
            raise KilnError(f"{failure}\nNo server was touched") from None
        resolved = self.engine.client.document(said)["services"]["vllm"].get("environment", {})
        found = {name: value.replace("$$", "$") for name, value in resolved.items() if value is not None}
        shell = {name: value[1:] for name in names if (value := found.pop(f"KILN_OFFERED_{name}"))}
        own = (*self.service.launch.env, spec.DIGEST_VARIABLE)
        return {name: value for name, value in found.items() if name not in own} | shell

    def is_on_trial(self, seen: Observed, *, recorded: bool) -> bool:
        return not recorded

    def stage(self, old: Observed | None) -> None:
        self.service = self._placed(self.service)
        self._old_values = self.held_values(old)
        self._took_over = bool(old and old.labels.get(_PROJECT) != self.name)
        self._compose(compose.project(self.service), self.values, "config", "--quiet")

    def switch(self) -> None:
        self._end_halt()
        self._up(self.service, self.values)

    def carry_on(self) -> None:
        """Compose starts the new server last."""

    def settle(self, previous: Service | None) -> None:
        if previous and (image := self.engine.image_id(previous.image)):
            self._hold_image(image)
        self.maintain()

    def bring_back(self, previous: Service | None) -> bool:
        if previous:
            self.engine.stop(self.name, at_once=True)
            names = (API_KEY, *previous.site.variable_names)
            values = self.values | {
                name: self._old_values[name] for name in names if name in self._old_values
            }
            self._up(self._placed(replace(previous, absent=frozenset([API_KEY]))), values)
        elif self._took_over:
            if self.engine.inspect(self.replaced):
                self.engine.remove(self.name)
                self.engine.rename(self.replaced, self.name)
            self.engine.stop(self.name)
            self._start_again()
        else:
            self.engine.stop(self.name, at_once=True)
            return False
        return True
