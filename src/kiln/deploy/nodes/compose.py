"""Docker Compose. It replaces the project's one container, so the way back is made again from the ledger."""

import os
import shutil

from kiln.deploy.client import QUERY_SECONDS, Client
from kiln.deploy.nodes.containers import Containers
from kiln.deploy.observed import Observed
from kiln.deploy.render import Service, compose_file
from kiln.deploy.waiting import ServerFailure
from kiln.system import files

_PROJECT = "com.docker.compose.project"


class Compose(Containers):
    keeps_the_old = False

    def _compose(self, service: Service, *words: str) -> None:
        client, env = Client([*self.engine.client.command, "compose"]), dict(self.inherited)
        if shutil.which("docker-compose") and not client.call("version").ok:
            client = Client(["docker-compose"])
            if host := service.site.host:
                env["DOCKER_HOST" if "://" in host else "DOCKER_CONTEXT"] = host
        with files.scratch() as folder:
            (folder / "compose.yaml").write_text(
                compose_file(self.engine.as_held(service) or service), "utf-8"
            )
            # As if the file had been saved here, so that a patch's relative paths and .env are found.
            where = ["--file", str(folder / "compose.yaml"), "--project-directory", os.curdir]
            said = client.call(*where, *words, timeout=service.stop_seconds + QUERY_SECONDS, env=env)
        if not said.ok:
            raise ServerFailure(client.failure(words[0], said))

    def _up(self, service: Service) -> None:
        old = self.engine.inspect(self.name)
        if old and old.labels.get(_PROJECT) != self.name:  # Compose would refuse the name
            self.engine.stop(self.name)
            self.engine.remove(self.previous)
            self.engine.rename(self.name, self.previous)
        self._compose(service, "up", "--detach", "--force-recreate")

    def is_on_trial(self, seen: Observed, *, recorded: bool) -> bool:
        return not recorded

    def stage(self, old: Observed | None) -> None:
        self.inherit_key(old)
        self._compose(self.service, "config", "--quiet")

    def switch(self) -> None:
        self._up(self.service)

    def starting(self, *, old: bool = False) -> Observed | None:
        return super().starting(old=True)

    def log(self) -> str:
        said = self.engine.logs(self.name)
        return said.output if said.ok else ""

    def settle(self, previous: Service | None) -> None:
        held = previous and self.engine.as_held(previous)
        if held and held.image.digest != self.service.image.digest:
            self.engine.remove(self.previous)
            self.engine.client.must(
                "create", "--pull=never", "--network=none", "--name", self.previous, held.image_name
            )

    def bring_back(self, previous: Service | None) -> bool:
        if previous:
            self.engine.remove(self.name)
            self._up(previous)
        elif (kept := self.engine.inspect(self.previous)) and kept.published:  # what --replace took over
            self.engine.remove(self.name)
            self.engine.rename(self.previous, self.name)
            self.engine.start(self.name)
        else:
            return False
        return True
