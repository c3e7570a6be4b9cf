"""The proxy under Docker, podman and Compose: the container NAME.proxy.

It is on the host's network, from where it reaches a server's port on loopback whatever network that has.
"""

import re
import time
from dataclasses import replace
from functools import partial

from kiln.deploy import loading, waiting
from kiln.deploy.engine import Engine
from kiln.deploy.observed import Difference, Observed
from kiln.deploy.proxy import config
from kiln.deploy.render import Service, docker, spec
from kiln.release import proxy_image
from kiln.release.proxy_image import STATE

SUFFIX = ".proxy"
_USER = 65532
_FIRST_OPEN_PORT = 1024
_START_SECONDS = 30


class Proxy:
    def __init__(self, engine: Engine, name: str) -> None:
        """`name` is the server's."""
        self._engine, self.name = engine, name + SUFFIX
        self._image: str | None = None

    def fetch(self, *, is_urgent: bool = False) -> str:
        """The id of the image, loaded unless the runtime has it. What `is_urgent` keeps the old one."""
        if self._image is None:
            seen = self._engine.inspect(self.name) if is_urgent else None
            self._image = seen.image_id if seen else loading.load_proxy(self._engine, proxy_image.image())
        return self._image

    def point(self, target: str) -> None:
        """At an address, or at HELD or STOPPED. There need be no proxy."""
        if self._engine.inspect(self.name):
            self._engine.put(self.name, STATE, {config.SERVER_FILE: target})

    def admit(self, service: Service, seen: Observed) -> None:
        """Send requests to this server, through the proxy that its address and certificates call for."""
        if seen.route is None:
            self.remove()
            return
        host, port = seen.route.host, seen.route.port
        listen = f"tcp6/[{host}]:{port}" if ":" in host else f"tcp4/{host}:{port}"
        # Unlike a published port, vLLM's own takes IPv4 too on that address.
        listen = f":{port}" if host == "::" and seen.address is None else listen
        python = partial(self._engine.python_in, seen.name)
        files = config.Config(listen, seen.flags, service.load_seconds).files(python)
        mark, old = config.fingerprint(self.fetch(), files), self._engine.inspect(self.name)
        if old and old.running:
            self._engine.put(self.name, STATE, {config.SERVER_FILE: seen.route.upstream})
            if old.labels.get(spec.PROXY_LABEL) == mark:
                return
        # Two of Caddy can share a port, so the new one listens before the old one stops.
        name = f"{self.name}.next"
        self._engine.remove(name, volumes=True)
        self._create(name, replace(service, bind=host, port=port), mark)
        self._engine.put(name, STATE, {**files, config.SERVER_FILE: seen.route.upstream})
        self._start(name)
        if old:
            time.sleep(1)  # for the requests that wait there to go on
            self._engine.stop(self.name)
            self._engine.remove(self.name, volumes=True)
        self._engine.rename(name, self.name)

    def _create(self, name: str, service: Service, mark: str) -> None:
        # Docker grants a capability only to root.
        is_low = service.port < _FIRST_OPEN_PORT
        user = ["--user=0", "--cap-add=NET_BIND_SERVICE"] if is_low else [f"--user={_USER}:{_USER}"]
        options = ["--pull=never", "--network=host", "--read-only", "--cap-drop=ALL", *user]
        options += ["--security-opt=no-new-privileges", "--tmpfs=/tmp:mode=1777", f"--volume={STATE}"]
        options += ["--restart=unless-stopped", f"--label={spec.PROXY_LABEL}={mark}"]
        options += [f"--label={spec.ROUTE_LABEL}={spec.Route(service.bind, service.port, 0)}"]
        # Its log says when it listens, so it must be one that kiln can read.
        options += ["--log-driver=json-file", "--log-opt=max-size=10mb", *docker.limits(service)]
        self._engine.client.must("create", f"--name={name}", *options, self.fetch())

    def _start(self, name: str) -> None:
        self._engine.start(name)
        for _ in waiting.polling(_START_SECONDS):
            log = self._engine.logs(name).output
            if "serving initial configuration" in log:
                return
            if error := re.search("^Error: .*", log, re.MULTILINE):
                self._engine.remove(name, volumes=True)
                raise waiting.ServerFailure(f"its proxy did not start: {error[0].rpartition('start: ')[2]}")
        self._engine.remove(name, volumes=True)
        raise waiting.ServerFailure(f"its proxy did not start in {_START_SECONDS} s: {log[-300:]}")

    def remove(self) -> None:
        """With its volume, which holds the server's TLS key."""
        for name in (f"{self.name}.next", self.name):
            self._engine.remove(name, volumes=True)

    def differences(self, seen: Observed) -> list[Difference]:
        if seen.route is None:
            return []
        found, wanted = self._engine.inspect(self.name), f"one that sends requests to {seen.name}"
        if not (found and found.running):
            return [Difference("proxy", wanted, f"{self.name} {found.state if found else 'is not there'}")]
        said = self._engine.client.must("cp", f"{self.name}:{STATE}/{config.SERVER_FILE}", "-", record=False)
        if seen.route.upstream not in said.output:
            return [
                Difference("proxy", wanted, f"{self.name} holds requests for a deploy that has not finished")
            ]
        return []
