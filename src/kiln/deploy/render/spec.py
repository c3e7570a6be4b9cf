"""What every runtime is told, decided once."""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.errors import UsageError
from kiln.formats import hold, stopping
from kiln.formats.flags import Flags
from kiln.formats.launch import NOT_TEXT, Launch
from kiln.formats.secrets import API_KEY
from kiln.release.ledger import profile
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.ledger.site import Site
from kiln.release.oci.names import Reference, is_loopback

PORT = 8000
MODEL = "/model"
CACHE = "/cache"
MODELS = "/srv/models"
# Tensor-parallel ranks talk through /dev/shm, and a container's default of 64 MB is too small.
SHARED_MEMORY_GIB = 16
# Reading hundreds of GB of weights from a slow disk, then compiling and capturing graphs.
LOAD_SECONDS = 3600
CHANNEL_LABEL, SETTINGS_LABEL, PROFILE_LABEL = "kiln.channel", "kiln.settings", "kiln.profile"
# Marks the container that only keeps the previous image on the node.
SLEEPER_LABEL = "kiln.sleeps"
# A server's `Route`, and the fingerprint of a proxy.
ROUTE_LABEL, PROXY_LABEL = "kiln.route", "kiln.proxy"
# The image cannot know its own digest, and exports this one among its metrics.
DIGEST_VARIABLE = "KILN_DIGEST"
# A shell and Compose both stop at this if the variable is unset or empty.
REQUIRED_KEY = f"${{{API_KEY}:?others can reach this server. Set a key or store --no-api-key with kiln site}}"
LOG_MEGABYTES, LOG_FILES = 100, 5
_LIVENESS = Path(__file__).parents[1] / "liveness.py"


@dataclass(frozen=True)
class Route:
    """The proxy listens on `host` and `port`, and finds the server on the host's loopback at `inner_port`."""

    host: str
    port: int
    inner_port: int

    @staticmethod
    def parse(text: str) -> "Route | None":
        found = re.fullmatch(r"(\S+) ([0-9]+) ([0-9]+)", text)
        return Route(found[1], int(found[2]), int(found[3])) if found else None

    def __str__(self) -> str:
        return f"{self.host} {self.port} {self.inner_port}"

    @property
    def upstream(self) -> str:
        return f"127.0.0.1:{self.inner_port}"

    @property
    def flags(self) -> tuple[str, ...]:
        """They put a server there that is on the host's network."""
        return "--host=127.0.0.1", f"--port={self.inner_port}"


@dataclass(frozen=True)
class Service:
    """`model_path` and `cache` are each an absolute path on the host, or the name of a volume."""

    name: str
    image: Reference
    launch: Launch
    model_path: str | None = None
    port: int = PORT
    bind: str = "127.0.0.1"
    gpus: int = 4
    cache: str | None = None
    # kiln's images run read-only and unprivileged. Nothing is known of what another image needs.
    confined: bool = True
    labels: dict[str, str] = field(default_factory=dict)
    restart: bool = True
    site: Site = field(default_factory=Site)  # read only for the settings that have no field here
    loaded: bool = False  # from a file, so it runs under its `loaded_name`
    profile: tuple[str, ...] = ()  # the flags of the image's own profile that a runtime must know
    # A deploy finds the rest out from the runtime.
    absent: frozenset[str] = frozenset()  # secrets that have no value, which must not stop a rollback
    rotates_logs: bool = True  # not if the engine's own log driver sends them elsewhere
    priority_class: str | None = None
    route: Route | None = None  # None if the server has the channel's address itself
    hold_file: str | None = None  # see formats/hold.py

    @property
    def flags(self) -> Flags:
        return self.launch.serve_flags(self.profile)

    @property
    def env(self) -> dict[str, str]:
        held = {hold.VARIABLE: self.hold_file} if self.hold_file else {}
        return {**self.launch.env, DIGEST_VARIABLE: self.image.digest, **held}

    @property
    def secret_names(self) -> list[str]:
        return list(dict.fromkeys([API_KEY, *(self.site.secret_env or ())]))

    @property
    def gpu_ids(self) -> list[str] | None:
        """None leaves the choice to the runtime."""
        chosen = self.site.gpu_ids
        if chosen and len(chosen) < self.gpus:
            raise UsageError(f"{self.name} takes {self.gpus} GPUs, and --gpu-ids names {len(chosen)}")
        return chosen and chosen[: self.gpus]

    @property
    def is_exposed(self) -> bool:
        """Whether another machine can reach the server."""
        site = self.site
        if site.on_host_network:
            return not is_loopback(str(self.flags.get("host")))
        ports = site.compose_server.get("ports")
        more = [
            *site.options("--publish", "-p", "--publish-all", "-P"),
            *(ports if isinstance(ports, list) else ()),
        ]
        hosts = [
            each.get("host_ip") if isinstance(each, dict) else str(each).rsplit(":", 2)[0] for each in more
        ]
        return site.runtime == "kubernetes" or not all(is_loopback(str(host)) for host in [self.bind, *hosts])

    @property
    def has_own_key(self) -> bool:
        """Whether the release or the site gives the server a key in a way that kiln does not look into."""
        own = json.dumps([self.site.extra_args, self.site.patch])
        return bool(
            self.flags.get("api-key")
            or self.launch.env.get(API_KEY)
            or re.search(rf'--api[-_]key|target={API_KEY}|{API_KEY},type=env|"{API_KEY}(=|": ?")', own)
        )

    @property
    def demands_key(self) -> bool:
        """Whether the server must not start without VLLM_API_KEY."""
        return self.is_exposed and not (self.site.no_api_key or self.has_own_key or API_KEY in self.absent)

    @property
    def image_name(self) -> str:
        return self.image.loaded_name if self.loaded else str(self.image)

    @property
    def model_volume(self) -> str:
        """By default a folder for each revision, so that a rollback restores the weights too."""
        names = {"{model}": self.launch.model or "default", "{revision}": self.launch.revision or ""}
        path = self.model_path or f"{MODELS}/{{model}}/{{revision}}"
        if not any(name in path for name in names):
            return path
        if not path.startswith("/"):
            return re.sub("|".join(names), lambda name: _plain(names[name[0]]), path).rstrip("-_.")
        parts = re.sub("|".join(names), lambda name: names[name[0]], path).split("/")
        return "/" + "/".join(part for part in parts if part not in ("", ".", ".."))

    @property
    def cache_volume(self) -> str:
        # An image that runs as root would leave files that kiln's user cannot replace.
        return self.cache or f"{self.name}-cache{'' if self.confined else '-other'}"

    @property
    def arguments(self) -> list[str]:
        given, model = self.launch.serve_flags(), self.launch.model
        named = [f"--served-model-name={model}"] if model and "served-model-name" not in given.values else []
        return [*([] if given.model else [MODEL]), *self.launch.args, *named]

    @property
    def command(self) -> list[str]:
        return [*self.arguments, *(self.route.flags if self.route and self.site.on_host_network else ())]

    @property
    def published(self) -> tuple[str, int]:
        """The host's address that leads to the container's port."""
        return ("127.0.0.1", self.route.inner_port) if self.route else (self.bind, self.port)

    @property
    def container_port(self) -> int:
        return self.flags.number("port", PORT)

    @property
    def tls(self) -> bool:
        return bool(self.flags.get("ssl-certfile"))

    @property
    def demands_certificate(self) -> bool:
        return self.tls and self.flags.number("ssl-cert-reqs", 0) == 2

    @property
    def shared_memory_gib(self) -> int:
        return SHARED_MEMORY_GIB + self.flags.offloaded_gib

    @property
    def load_seconds(self) -> int:
        return self.site.load_timeout or LOAD_SECONDS

    @property
    def stop_seconds(self) -> int:
        return stopping.stop_seconds(self.flags)

    @property
    def health_check(self) -> tuple[str, ...]:
        port = self.route.inner_port if self.route and self.site.on_host_network else self.container_port
        if self.demands_certificate:  # which the check does not have
            return "python3", "-c", f"import socket; socket.create_connection(('127.0.0.1', {port}))"
        # The kubelet restarts a container by itself.
        restart = ["restart"] if self.restart and self.site.runtime != "kubernetes" else []
        scheme = "https" if self.tls else "http"
        return "python3", "-c", _LIVENESS.read_text("utf-8"), str(port), scheme, *restart

    @property
    def fingerprint(self) -> str:
        """Equal for two services of which neither needs a restart to become the other."""
        shown = ("format", "host", "load_timeout", "model_volume", "cache_volume", "gpus", "port", "bind")
        ignored = (*shown, "no_api_key", "replicas")
        rest = {key: value for key, value in self.site.to_json().items() if key not in ignored}
        if self._sizes != replace(self, profile=())._sizes:
            rest["profile"] = self._sizes
        release = [self.image.digest, self.launch.to_json(), self.labels.get("kiln.weights")]
        place = [self.model_volume, self.cache_volume, self.bind, self.port, self.gpus]
        return hashlib.sha256(json.dumps([release, place, rest], sort_keys=True).encode()).hexdigest()[:16]

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.container_port, self.tls, self.shared_memory_gib, self.stop_seconds

    @property
    def all_labels(self) -> dict[str, str]:
        ours = {**self.labels, SETTINGS_LABEL: self.fingerprint} if self.labels else {}
        ours |= {ROUTE_LABEL: str(self.route)} if self.route else {}
        return ours | ({PROFILE_LABEL: shlex.join(self.profile)} if self.profile else {})


def service(channel: Channel, entry: Entry | None = None, site: Site | None = None) -> Service:
    """By default the pinned release, with the channel's stored settings."""
    entry, site = entry or channel.pinned(), site or channel.site
    labels = {
        CHANNEL_LABEL: channel.name,
        "kiln.marlin": entry.marlin,
        "kiln.model-revision": entry.launch.revision,
        "kiln.weights": entry.weights,
        "kiln.pinned-at": entry.time,
        "kiln.pinned-by": entry.by,
        "kiln.reason": entry.reason,
    }
    needed = entry.gpus or profile.implied_gpus(entry.launch, has_record=entry.record is not None)
    return Service(
        _name(channel.name),
        entry.image,
        entry.launch,
        model_path=site.model_volume,
        port=site.port or entry.launch.serve_flags(entry.profile).number("port", PORT),
        bind="0.0.0.0" if site.on_host_network else site.bind or Service.bind,
        gpus=needed if site.gpus is None else site.gpus,
        cache=site.cache_volume,
        confined=entry.record is not None,
        labels={key: NOT_TEXT.sub("\ufffd", value) for key, value in labels.items() if value},
        site=site,
        loaded=entry.bundle is not None,
        profile=entry.profile,
        priority_class=site.priority_class,
    )


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())


def _name(channel: str) -> str:
    """A name that Docker, Compose and Kubernetes all accept, and that no two channels share."""
    plain = _plain(channel)[:40].strip("-")
    suffix = "" if plain == channel else f"-{hashlib.sha256(channel.encode()).hexdigest()[:6]}"
    return f"kiln-{plain}{suffix}"
