"""How a channel is deployed: the runtime, the address, the volumes. A rollback leaves these alone."""

import ipaddress
import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, get_type_hints

from kiln.errors import UsageError
from kiln.formats import flags, schema, secrets
from kiln.formats.launch import NOT_TEXT
from kiln.formats.schema import Json
from kiln.system.progress import note

FORMATS = ("docker", "podman", "compose", "kubernetes")

_KUBERNETES = (
    *("pull_secret", "namespace", "runtime_class", "priority_class", "node_selector"),
    *("cpu", "memory", "any_user", "replicas"),
)
_ONLY_FOR = {
    **dict.fromkeys(_KUBERNETES, ("kubernetes",)),
    **dict.fromkeys(("bind", "gpu_ids"), ("docker", "podman", "compose")),
    "extra_args": ("docker", "podman"),
    "selinux": ("podman",),
    "patch": ("compose", "kubernetes"),
}
_PATCH_KEYS = {
    "kubernetes": ("Deployment", "Service"),
    "compose": ("services", "volumes", "networks", "configs", "secrets"),
}
# These are written in one runtime's own words.
_BOUND_TO_FORMAT = ("host", "patch", "extra_args")
_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a Kubernetes name: lower-case letters, digits and dashes"
# How Compose and Kubernetes refer to a variable.
_REFERENCE = re.compile(r"\$(\w+|\(\w+\)|\{\w+(:?\?[^}]*)?\})")
PLACEHOLDERS = ("{model}", "{revision}")
VOLUME_NAME = r"(?![_.-])([A-Za-z0-9_.-]|{model}|{revision})+"
_VOLUME = rf"(?s)/.*|{VOLUME_NAME}", "an absolute path or a volume's name"
_SPELLINGS = {
    "format": ("|".join(FORMATS), f"one of {', '.join(FORMATS)}"),
    "host": (r"[^\s-]\S*", "a context's or connection's name, or a URL such as ssh://gpu1"),
    "model_volume": _VOLUME,
    "cache_volume": _VOLUME,
    "pull_secret": _NAME,
    "namespace": (r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", _NAME[1]),
    "runtime_class": _NAME,
    "priority_class": _NAME,
    "gpu_ids": (r"[0-9]+(:[0-9]+)?|(GPU|MIG)-[0-9a-f-]+", "indices or UUIDs as `nvidia-smi -L` lists them"),
    "secret_env": (r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name and no value"),
    "cpu": (r"[0-9]+(\.[0-9]+)?m?", "a number of cores, such as 16 or 500m"),
    "memory": (r"[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])", "a size with its unit, such as 256Gi"),
    "selinux": ("disable|keep", "disable or keep"),
}


@dataclass(frozen=True)
class Site:
    """Each setting is None until somebody chooses it. docs/operate/deploying.md gives the defaults."""

    format: str | None = None
    host: str | None = None
    model_volume: str | None = None
    cache_volume: str | None = None
    gpus: int | None = None
    port: int | None = None
    bind: str | None = None
    load_timeout: int | None = None
    extra_args: list[str] | None = None
    selinux: str | None = None
    pull_secret: str | None = None
    namespace: str | None = None
    runtime_class: str | None = None
    node_selector: dict[str, str] | None = None
    cpu: str | None = None
    memory: str | None = None
    any_user: bool | None = None
    patch: dict[str, Any] | None = None
    no_api_key: bool | None = None
    secret_env: list[str] | None = None
    gpu_ids: list[str] | None = None
    replicas: int | None = None
    priority_class: str | None = None
    no_proxy: bool | None = None

    @property
    def runtime(self) -> str:
        return self.format or "docker"

    @property
    def compose_server(self) -> Json:
        """What a patch for Compose says of the server."""
        services = (self.patch or {}).get("services")
        server = services.get("vllm") if isinstance(services, dict) else None
        return server if isinstance(server, dict) else {}

    @property
    def on_host_network(self) -> bool:
        """Then nothing is published, and the server's own --host and --port are its address."""
        if self.runtime == "compose":
            return self.compose_server.get("network_mode") == "host"
        words = " ".join(self.extra_args or ())
        return self.runtime != "kubernetes" and bool(re.search(r"(^| )--net(work)?[= ]host( |$)", words))

    def options(self, *names: str) -> list[str]:
        """The values that --extra-args gives to any of these options of `docker run`."""
        words, found = self.extra_args or [], []
        for word, following in zip(words, [*words[1:], ""], strict=False):
            for name in names:
                if word == name:
                    found.append(following)
                elif word.startswith(f"{name}=") or (len(name) == 2 and word.startswith(name)):
                    found.append(word.removeprefix(name).removeprefix("="))
        return found

    @property
    def variable_names(self) -> list[str]:
        """The variables that the site passes by name, so that their values stay out of the ledger."""
        return [*(self.secret_env or ()), *filter(str.isidentifier, self.options("--env", "-e"))]

    def refusal(self, key: str) -> str:
        """Why a setting is one of the `misfits`."""
        if self.runtime in _ONLY_FOR.get(key, FORMATS):
            return f"{flag(key)} does not apply to the host's network, where --serve-args sets the address"
        return f"{flag(key)} does not apply to {self.runtime}"

    def to_json(self) -> Json:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def misfits(self) -> list[str]:
        """The settings that mean nothing to this runtime."""
        idle = ("bind", "port") if self.on_host_network else ()
        return [
            key for key in self.to_json() if key in idle or self.runtime not in _ONLY_FOR.get(key, FORMATS)
        ]

    def with_flags(self, given: Json) -> "Site":
        """These settings under a command line's, which win."""
        site = replace(self, **given)
        if site.runtime != self.runtime:
            foreign = [key for key in _BOUND_TO_FORMAT if key in self.to_json() and key not in given]
            for key in foreign:
                note(f"the stored {flag(key)} is not for {site.runtime}, and is left out")
            site = replace(site, **dict.fromkeys(foreign))
        for key in (unused := site.misfits()):
            if key in given:
                raise UsageError(site.refusal(key))
            note(f"the stored {site.refusal(key)}, and is left out")
        site = replace(site, **dict.fromkeys(unused))
        site.check_patch()
        return site

    def check_patch(self) -> None:
        known = _PATCH_KEYS.get(self.runtime, ())
        for key, value in (self.patch or {}).items():
            if key not in known or not isinstance(value, dict):
                raise UsageError(
                    f"--patch cannot set {key!r}; for {self.runtime} its objects are {', '.join(known)}"
                )


KEYS = tuple(field.name for field in fields(Site))
_TYPES = get_type_hints(Site)


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def check(settings: Json) -> Json:
    """Refuse a setting that no runtime would take, be it typed or read from a ledger."""
    for key, value in settings.items():
        if key not in KEYS:
            raise UsageError(
                f"there is no site setting {key!r}; {schema.suggestion(key, KEYS) or 'upgrade kiln'}"
            )
        if found := schema.problem(value, _TYPES[key], flag(key)):
            raise UsageError(found)
        if value is not None:
            _check_value(key, value)
    return settings


def _check_value(key: str, value: Any) -> None:
    if any(NOT_TEXT.search(text) for text in _texts(value)):
        raise UsageError(f"{flag(key)} must be UTF-8 text")
    for text in _texts(value) if key in _SPELLINGS else ():
        if not re.fullmatch(_SPELLINGS[key][0], text):
            raise UsageError(f"{flag(key)} takes {_SPELLINGS[key][1]}, not {secrets.mask(text)!r}")
    if key == "gpu_ids" and len(set(value)) < len(value):
        raise UsageError("--gpu-ids names one GPU twice")
    if key == "replicas" and value < 1:
        raise UsageError("--replicas must be at least 1; `kiln stop` stops a server")
    if (key == "gpus" and value < 0) or (key == "port" and not 1 <= value <= 65535):
        raise UsageError("--gpus must be at least 0, and --port from 1 to 65535")
    if key == "load_timeout" and value < 10:
        raise UsageError("--load-timeout must be at least 10 seconds")
    if key == "extra_args" and any(
        word.partition("=")[0] in ("--name", "--detach", "-d", "--rm") for word in value
    ):
        raise UsageError(
            "--extra-args cannot hold --name, --detach or --rm: kiln must find the container again"
        )
    if key == "bind":
        try:
            ipaddress.ip_address(value)
        except ValueError:
            raise UsageError(f"--bind takes an IP address, not {value!r}") from None


def refuse_secrets(settings: Json) -> None:
    for key, value in settings.items():
        if _holds_secret(value):
            raise UsageError(f"{flag(key)} holds a secret, and {secrets.NOT_IN_LEDGER}")


def _holds_secret(value: Any, label: str = "") -> bool:
    """`label` is the variable, key or flag that is given this value."""
    if isinstance(value, dict):
        # Kubernetes writes a variable or a header as {"name": ..., "value": ...}.
        named = {**value, str(value.get("name", "")): value.get("value")}
        return any(_holds_secret(item, "" if "/" in name else name) for name, item in named.items())
    if isinstance(value, list):
        labels = [word if isinstance(word, str) and re.fullmatch(r"--[\w-]+", word) else "" for word in value]
        return any(map(_holds_secret, value, ["", *labels]))
    if not isinstance(value, str) or _REFERENCE.fullmatch(value):
        return False
    if flags.is_flag(value) and "=" not in value:
        return False
    if value and label != "--secret" and secrets.is_secret(label):  # podman's --secret only names one
        return True
    name, equals, given = value.removeprefix("-e").partition("=")
    return secrets.mask(value) != value or bool(equals and _holds_secret(given, name))


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return _texts([*value, *value.values()])
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []
