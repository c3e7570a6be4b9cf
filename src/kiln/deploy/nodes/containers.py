"""Docker and podman.

The new container is NAME.next until it has answered. The old one is only stopped, so that it can come back
exactly as it was. After that NAME.previous sleeps in its image, which no `prune` takes while it runs.

Each server has a port of its own on loopback, so the proxy can tell the accepted one from one on trial.
"""

import os
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kiln.deploy import loading, questions
from kiln.deploy.engine import HALTED, Engine
from kiln.deploy.lock import Store
from kiln.deploy.nodes import lock_stores, systemd
from kiln.deploy.nodes.base import Node
from kiln.deploy.observed import Difference, Observed
from kiln.deploy.proxy import config, container
from kiln.deploy.render import Service, docker, spec
from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import hold
from kiln.formats.secrets import API_KEY
from kiln.system import textfile
from kiln.system.programs import Finished
from kiln.system.progress import note

_EVERYWHERE = {"0.0.0.0", "::"}
# Below both the kernel's ephemeral ports and Kubernetes' node ports.
_INNER_PORTS = range(20000, 30000)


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
        self.halted, self.replaced = self.name + HALTED, f"{self.name}.replaced"
        self.on_trial = self.next  # the new server's name until it has answered
        self.client = self.engine.client
        self.proxy, self._has_proxy = container.Proxy(self.engine, self.name), False
        self._is_staged = False

    def lock_store(self) -> Store:
        return lock_stores.Volumes(self.client, self.name)

    def serving(self) -> Observed | None:
        arriving, settled = self.engine.inspect(self.next), self.engine.inspect(self.name)
        if arriving and arriving.running and not (settled and settled.running):
            return arriving
        return settled or self.engine.inspect(self.halted)

    def offered_values(self) -> dict[str, str]:
        """The client reads each --env-file on this machine, and a variable of the shell wins over it."""
        site, found = self.service.site, {}
        for path in site.options("--env-file"):
            for line in textfile.read_text(Path(path)).split("\n"):
                name, equals, value = line.lstrip().partition("=")
                if name.isidentifier() and (equals or name in os.environ):
                    found[name] = value if equals else os.environ[name]
        set_outright = {
            *self.service.launch.env,
            *(each.partition("=")[0] for each in site.options("--env", "-e") if "=" in each),
        }
        found |= {name: os.environ[name] for name in (API_KEY, *site.variable_names) if name in os.environ}
        return {name: value for name, value in found.items() if name not in set_outright}

    def held_values(self, seen: Observed | None) -> dict[str, str]:
        if seen is None:  # a killed run may have left only a container that has never started
            label = f"--filter=label={spec.CHANNEL_LABEL}={self.service.labels[spec.CHANNEL_LABEL]}"
            seen = max(self.engine.listed("--all", label), key=lambda each: each.created, default=None)
        if seen is None:
            return {}
        keys = seen.flags.get("api-key")  # vLLM prefers the flag to the variable
        return seen.env | ({API_KEY: keys[0]} if isinstance(keys, list) else {})

    def faults(self, seen: Observed) -> list[Difference]:
        found = self.proxy.differences(seen)
        if seen.name != self.next and (waiting := self.engine.inspect(self.next)) and waiting.running:
            found.append(Difference("container", f"only {self.name}", f"{self.next} waits for the GPUs"))
        if self.engine.runtime == "podman" and systemd.is_missing(self.service):
            found.append(Difference("reboot", "a server that returns", f"{self.name}.service is not enabled"))
        return found

    def proxy_of(self, seen: Observed) -> str | None:
        return self.proxy.name if seen.route else None

    def lacks_proxy(self, seen: Observed) -> bool:
        return self._has_proxy and not seen.route

    def fetch_proxy(self, *, offline: bool, is_urgent: bool) -> None:
        try:
            self._has_proxy = not self.service.site.no_proxy and bool(self.proxy.fetch(is_urgent=is_urgent))
        except KilnError as error:
            if not is_urgent:
                raise KilnError(
                    f"{error}\n--no-proxy deploys without the proxy. No server was touched"
                ) from None
            note(f"warning: going on without the proxy: {error}")

    def hold(self) -> None:
        self.proxy.point(config.HELD)

    def admit(self, seen: Observed) -> None:
        self.proxy.admit(self.service, seen)

    def _placed(self, service: Service) -> Service:
        """The service as this node runs it: behind the proxy, on a port that no container has."""
        service = replace(service, rotates_logs=self.engine.logs_to_files())
        if service.site.no_proxy or not self._has_proxy:
            return service
        taken = {service.port}
        for seen in self.engine.listed("--all"):
            taken |= {port for _, port in seen.published} | ({seen.route.inner_port} if seen.route else set())
        host = str(service.flags.get("host") or "::") if service.site.on_host_network else service.bind
        inner_port = secrets.choice([port for port in _INNER_PORTS if port not in taken])
        return replace(service, route=spec.Route(host, service.port, inner_port))

    def _point_at_the_accepted(self) -> None:
        if (seen := self.engine.inspect(self.name)) and seen.route:
            self.proxy.point(seen.route.upstream)

    def strangers(self) -> list[Observed]:
        image = self.engine.image_id(self.service.image)
        return [
            seen
            for seen in self.engine.listed()
            if seen.name not in (self.name, self.next)
            and not seen.name.startswith(self.proxy.name)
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
            server = seen.name.removesuffix(container.SUFFIX)
            if server != replace and self._holds_the_address(seen):
                raise KilnError(
                    f"the container {seen.name} holds port {self.service.port}, and is not {self.name}. "
                    f"Add --replace {server} to take over from it, or choose another --port"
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
            self.engine.remove(self.halted)
            if self.engine.inspect(name + container.SUFFIX):
                self.proxy.remove()
                self.engine.rename(name + container.SUFFIX, self.proxy.name)
            self.engine.rename(name, self.name)

    def differences(self, service: Service, seen: Observed) -> list[Difference]:
        return self.engine.differences(service, seen)

    def fetch(self, *, offline: bool, bundle: Path | None, config: str | None) -> None:
        image = self.service.image
        if self.engine.image_id(image) is None:
            if self.service.confined:
                self.engine.require_zstd()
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
                    advice = "With no registry, --bundle FILE loads what `kiln export` wrote"
                    if "HTTP response to HTTPS client" in str(error):
                        advice = (
                            "This registry has no TLS. On the node, give it `insecure = true` in podman's "
                            "registries.conf, or list it in Docker's insecure-registries; see "
                            "docs/operate/registries.md"
                        )
                    raise KilnError(f"{error}\n{advice}") from error
        # An image's id is its config's digest, or in Docker's containerd store its manifest's.
        found = f"sha256:{self.engine.image_id(image)}"
        if config and found not in (config, image.digest):
            raise KilnError(
                f"{self.service.image_name} on this node is another image, {found}; remove that tag"
            )

    def python_beside(self, args: list[str], seconds: float | None) -> Finished:
        name = f"{self.name}.check-{secrets.token_hex(4)}"
        command = self.engine.job(self.service, name, "python3", args)
        try:
            return self.engine.client.call(*command[len(self.engine.client.command) :], timeout=seconds)
        finally:
            self.engine.remove(name)

    def python_in(self, name: str, args: list[str], seconds: float | None) -> Finished:
        return self.engine.python_in(name, args, seconds)

    def is_on_trial(self, seen: Observed, *, recorded: bool) -> bool:
        return seen.name == self.next

    def stage(self, old: Observed | None) -> None:
        self.service = self._placed(self.service)
        if not (old and old.name == self.next):
            if old and old.running and self._can_start_early():
                file = f"{spec.CACHE}/hold/{self.name}.{secrets.token_hex(8)}"
                self.service = replace(self.service, hold_file=file)
            self._create()

    def _can_start_early(self) -> bool:
        """Not if both servers would need the same address."""
        own = self.service.site.options("--publish", "-p", "--ip", "--ip6", "--mac-address")
        obeys = self.engine.image_labels(self.service.image).get(hold.LABEL) == "1"
        return bool(obeys and self.service.route and not own)

    def _create(self) -> None:
        self.engine.remove(self.next)
        self.engine.create(
            replace(self.service, name=self.next, cache=self.service.cache_volume), self.values
        )
        self._is_staged = True

    def start_early(self) -> bool:
        if file := self.service.hold_file:
            self.engine.put(self.next, spec.CACHE, {file.removeprefix(f"{spec.CACHE}/"): ""})
            self.engine.start(self.next)
        return bool(file)

    def is_ready(self, seconds: float) -> bool:
        [seen] = self.starting()
        if seen.restarts or not seen.running:
            raise ServerFailure(f"it {'exited' if seen.running else seen.state} while it got ready")
        return questions.is_ready(partial(self.python_in, self.next), seconds)

    def call_off(self) -> None:
        self._point_at_the_accepted()
        if self._is_staged:
            self.engine.remove(self.next)

    def _end_halt(self) -> None:
        if self.engine.inspect(self.halted):
            if self.engine.inspect(self.name):
                self.engine.remove(self.halted)
            else:
                self.engine.rename(self.halted, self.name)

    def switch(self) -> None:
        if not self._is_staged:  # another run's container has the name, and was never accepted
            self._create()
        self._end_halt()
        self.carry_on()

    def carry_on(self) -> None:
        self.engine.stop(self.name)
        [seen] = self.starting()
        if not seen.route:
            self.proxy.remove()
        if not seen.running:
            self.engine.start(self.next)
        if hold.VARIABLE in seen.env:
            questions.end_hold(partial(self.python_in, self.next))
        # Nothing answers there now, so requests go on waiting. But a reboot would start that server again.
        self._point_at_the_accepted()

    def starting(self, *, old: bool = False) -> list[Observed]:
        if seen := self.engine.inspect(self.name if old else self.on_trial):
            return [seen]
        raise ServerFailure("its container has been removed")

    def log(self) -> str:
        said = self.engine.logs(self.on_trial)
        return said.output if said.ok else ""

    def log_words(self, options: list[str]) -> list[str] | None:
        return ["logs", *options, seen.name] if (seen := self.serving()) else None

    def halt(self) -> None:
        """Under another name, which no reboot starts."""
        self.proxy.point(config.STOPPED)
        self.engine.stop(self.next)
        self.engine.stop(self.name)
        if last := next((name for name in (self.name, self.next) if self.engine.inspect(name)), None):
            self.engine.remove(self.halted)
            self.engine.rename(last, self.halted)
        self.engine.remove(self.next)
        self.proxy.remove()

    def maintain(self) -> None:
        self.engine.remove(self.next)
        self._disarm_replaced()
        # An earlier kiln kept a whole stopped server under this name, which a prune would take.
        if (kept := self.engine.inspect(self.previous)) and spec.SLEEPER_LABEL not in kept.labels:
            self.engine.remove(self.previous)
            self._hold_image(kept.image_id)
        if self.engine.runtime == "podman":
            systemd.install(self.service)

    def settle(self, previous: Service | None) -> None:
        if self.engine.inspect(self.next):  # or this is being repeated, and the new server has its name
            if old := self.engine.inspect(self.name):
                self._hold_image(old.image_id)
                if spec.CHANNEL_LABEL in old.labels:
                    self.engine.remove(self.name)
                else:  # the ledger could not make it again
                    self.engine.remove(self.replaced)
                    self.engine.rename(self.name, self.replaced)
            self.engine.rename(self.next, self.name)
        self.maintain()

    def _hold_image(self, image_id: str) -> None:
        """Nothing here may keep the new server from getting its name."""
        if image_id == self.engine.image_id(self.service.image):
            return  # new settings must not let go of the image before
        self.engine.remove(self.previous)
        options = ["--pull=never", "--network=none", "--read-only", "--cap-drop=ALL", "--no-healthcheck"]
        options += ["--restart=unless-stopped", "--stop-timeout=0", "--env=NVIDIA_VISIBLE_DEVICES=void"]
        options += [f"--label={spec.SLEEPER_LABEL}={self.name}", *docker.limits(self.service)]
        sleep = ["--entrypoint=python3", image_id, "-c", "import signal; signal.pause()"]
        if not (said := self.client.call("run", "--detach", f"--name={self.previous}", *options, *sleep)).ok:
            self.engine.require()
            note(
                f"warning: a prune may take the previous release's image: {self.client.failure('run', said)}"
            )

    def _disarm_replaced(self) -> None:
        """With `--restart always` it would return at a reboot, and take the port and the GPUs."""
        if (old := self.engine.inspect(self.replaced)) and old.restart_policy == "always":
            self.client.call("update", "--restart=no", self.replaced)
            if (old := self.engine.inspect(self.replaced)) and old.restart_policy == "always":
                note(f"removing {self.replaced}, as {self.engine.runtime} cannot change its --restart always")
                self.engine.remove(self.replaced)

    def _start_again(self) -> None:
        if (seen := self.engine.inspect(self.name)) and not seen.route:
            self.proxy.remove()
        self.engine.start(self.name)

    def bring_back(self, previous: Service | None) -> bool:
        self.engine.stop(self.next, at_once=True)
        self._end_halt()
        if exists := self.engine.inspect(self.name):
            self.engine.stop(self.name)  # it may still be finishing its requests, and would exit after that
        elif previous:  # it was started with --rm, or somebody has removed it
            self.engine.create(self._placed(previous), self.values)
        if exists or previous:
            self._start_again()
        with suppress(KilnError):  # last, as the site does not need it. The next deploy tries again
            self.engine.remove(self.next)
        return bool(exists or previous)
