"""What every runtime is told, decided once."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from kiln.formats import stopping
from kiln.formats.launch import NOT_TEXT, Launch
from kiln.release.ledger import profile
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.ledger.site import Site
from kiln.release.oci.names import Reference, keep_tag

PORT = 8000
MODEL = "/model"
CACHE = "/cache"
MODELS = "/srv/models"
# Tensor-parallel ranks talk through /dev/shm, and a container's default of 64 MB is too small.
SHARED_MEMORY_GIB = 16
# Reading hundreds of GB of weights from a slow disk, then compiling and capturing graphs.
LOAD_SECONDS = 3600
CHANNEL_LABEL, SETTINGS_LABEL = "kiln.channel", "kiln.settings"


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
    # Docker forgets the digest of an image that it loads from a file, so that one runs under a tag.
    loaded: bool = False

    @property
    def image_name(self) -> str:
        image = self.image
        return str(Reference(image.repository, tag=keep_tag(image.digest)) if self.loaded else image)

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
    def container_port(self) -> int:
        return self.launch.serve_flags().number("port", PORT)

    @property
    def tls(self) -> bool:
        return bool(self.launch.serve_flags().get("ssl-certfile"))

    @property
    def demands_certificate(self) -> bool:
        return self.tls and self.launch.serve_flags().number("ssl-cert-reqs", 0) == 2

    @property
    def shared_memory_gib(self) -> int:
        return SHARED_MEMORY_GIB + self.launch.serve_flags().offloaded_gib

    @property
    def load_seconds(self) -> int:
        return self.site.load_timeout or LOAD_SECONDS

    @property
    def stop_seconds(self) -> int:
        return stopping.stop_seconds(self.launch.serve_flags())

    @property
    def health_check(self) -> tuple[str, ...]:
        # http.client, unlike urllib, ignores the proxy settings that Docker injects.
        place = f'"127.0.0.1", {self.container_port}, timeout=10'
        if self.demands_certificate:
            return "python3", "-c", f"import http.client as h; h.HTTPConnection({place}).connect()"
        # The certificate is for the server's public name, and not for loopback.
        unchecked = "context=ssl._create_unverified_context()"
        secure = f"import http.client as h, ssl; c = h.HTTPSConnection({place}, {unchecked})"
        connect = secure if self.tls else f"import http.client as h; c = h.HTTPConnection({place})"
        return "python3", "-c", f'{connect}; c.request("GET", "/health"); exit(c.getresponse().status != 200)'

    @property
    def fingerprint(self) -> str:
        """Equal for two services of which neither needs a restart to become the other."""
        shown = ("format", "host", "load_timeout", "model_volume", "cache_volume", "gpus", "port", "bind")
        rest = {key: value for key, value in self.site.to_json().items() if key not in shown}
        release = [self.image.digest, self.launch.to_json(), self.labels.get("kiln.weights")]
        place = [self.model_volume, self.cache_volume, self.bind, self.port, self.gpus]
        return hashlib.sha256(json.dumps([release, place, rest], sort_keys=True).encode()).hexdigest()[:16]

    @property
    def all_labels(self) -> dict[str, str]:
        return {**self.labels, SETTINGS_LABEL: self.fingerprint} if self.labels else {}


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
        port=site.port or entry.launch.serve_flags().number("port", PORT),
        bind="0.0.0.0" if site.on_host_network else site.bind or Service.bind,
        gpus=needed if site.gpus is None else site.gpus,
        cache=site.cache_volume,
        confined=entry.record is not None,
        labels={key: NOT_TEXT.sub("\ufffd", value) for key, value in labels.items() if value},
        site=site,
        loaded=entry.bundle is not None,
    )


def _plain(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())


def _name(channel: str) -> str:
    """A name that Docker, Compose and Kubernetes all accept, and that no two channels share."""
    plain = _plain(channel)[:40].strip("-")
    suffix = "" if plain == channel else f"-{hashlib.sha256(channel.encode()).hexdigest()[:6]}"
    return f"kiln-{plain}{suffix}"
