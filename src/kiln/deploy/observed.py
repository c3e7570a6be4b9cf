"""A server as its runtime describes it, and how that differs from what was asked for."""

import ipaddress
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from kiln.deploy.render import Service, spec
from kiln.formats import flags, hold, secrets

# Container runtimes and their clients add these by themselves.
_RUNTIMES_OWN = re.compile(r"CONTAINER|HOME|HOSTNAME|PATH|TERM|\w+_PROXY", re.IGNORECASE)
# NVIDIA's toolkit also replaces the image's own. A container of an earlier kiln has no digest.
_NOT_COMPARED = re.compile(rf"NVIDIA_\w+|{spec.DIGEST_VARIABLE}|{hold.VARIABLE}")


@dataclass(frozen=True)
class Observed:
    name: str
    running: bool
    restarts: int
    image: str  # as it was named
    image_id: str
    args: tuple[str, ...]
    env: dict[str, str]
    labels: dict[str, str]
    address: tuple[str, int] | None  # where the server is published; None on the host's network
    model_volume: str | None
    cache_volume: str | None
    created: float
    state: str  # for a person
    entrypoint: tuple[str, ...] = ()
    published: tuple[tuple[str, int], ...] = ()  # every address of the host that it holds
    id: str = ""
    has_crashed: bool = False  # it is down, and nobody told it to stop
    is_halted: bool = False  # by `kiln stop`
    restart_policy: str = ""
    route: spec.Route | None = None  # None unless the container is behind a proxy
    own_args: tuple[str, ...] = ()  # what follows `args`, to put it there on the host's network
    asked_for: frozenset[str] | None = (
        None  # the words of the command that made it, if the runtime keeps that
    )

    @property
    def flags(self) -> flags.Flags:
        return server_flags(self.args + self.own_args, self.labels)

    @property
    def port(self) -> int:
        """The port that the release asks for."""
        return server_port(server_flags(self.args, self.labels))


@dataclass(frozen=True)
class Difference:
    what: str
    pinned: str
    running: str

    def __str__(self) -> str:
        return f"{self.what}: {self.running}, where the pin calls for {self.pinned}"


def server_flags(args: Sequence[str], labels: Mapping[str, str]) -> flags.Flags:
    """A container's arguments, over what it says of its image's profile."""
    return flags.effective(shlex.split(labels.get(spec.PROFILE_LABEL, "")), args)


def server_port(given: flags.Flags) -> int:
    """Of any container, whose arguments may be no server's."""
    port = str(given.get("port"))
    return int(port) if port.isdecimal() else spec.PORT


def moment(text: str) -> float:
    """Seconds since the epoch, rounded down. Python 3.10 reads neither nanoseconds nor Z."""
    zone = text[19:].lstrip(".0123456789")
    return datetime.fromisoformat(text[:19] + ("+00:00" if zone in ("Z", "") else zone)).timestamp()


def settings_differences(
    service: Service, seen: Observed, image_env: Mapping[str, str], added: Collection[str] | None = ()
) -> list[Difference]:
    """All but the image. `added` are the variables that the site's own settings add; None if any may be."""
    found = []
    if list(seen.args) != service.arguments:
        found.append(
            Difference("flags", *(shlex.join(secrets.mask_json(a)) for a in (service.arguments, seen.args)))
        )
    wanted = {**image_env, **service.launch.env}
    for name in sorted(wanted.keys() | seen.env.keys()):
        is_runtimes = name not in wanted and _RUNTIMES_OWN.fullmatch(name)
        is_sites = name not in service.launch.env and (
            added is None or name in added or name in service.secret_names or _NOT_COMPARED.fullmatch(name)
        )
        if wanted.get(name) != seen.env.get(name) and not (is_runtimes or is_sites):
            found.append(Difference("environment", _variable(name, wanted), _variable(name, seen.env)))
    return found + _place_differences(service, seen)


def _place_differences(service: Service, seen: Observed) -> list[Difference]:
    in_cluster = service.site.runtime == "kubernetes"
    pairs = {
        "model volume": (service.model_volume, seen.model_volume),
        "cache volume": (service.cache if in_cluster else service.cache_volume, seen.cache_volume),
        "address": (_address(("" if in_cluster else service.bind, service.port)), _address(seen.address)),
    }
    if seen.address is None and service.site.on_host_network:
        del pairs["address"]
    return [
        Difference(what, ours or "none", theirs or "none")
        for what, (ours, theirs) in pairs.items()
        if ours != theirs
    ]


def fingerprint_differs(service: Service, seen: Observed) -> bool:
    return seen.labels.get(spec.SETTINGS_LABEL) != service.fingerprint


def _address(address: tuple[str, int] | None) -> str | None:
    if address is None:
        return None
    host, port = address
    return f"[{ipaddress.ip_address(host)}]:{port}" if ":" in host else f"{host}:{port}"


def _variable(name: str, env: Mapping[str, str]) -> str:
    return f"{name}={secrets.mask_json(env[name], name)}" if name in env else f"no {name}"
