"""podman has no daemon, so only systemd can start a server after a reboot.

The unit starts the container by its name. So a container that has been replaced, put on trial or stopped on
purpose does not return, and the unit need not change with the release.
"""

import os
import shutil
from pathlib import Path

from kiln.deploy.client import Client
from kiln.deploy.render import Service, spec
from kiln.errors import KilnError
from kiln.system import files
from kiln.system.progress import note

# These choose podman's store, and the unit must see the same containers.
_SETTINGS = (
    "CONTAINERS_CONF",
    "CONTAINERS_STORAGE_CONF",
    "STORAGE_DRIVER",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'


def _is_local(service: Service) -> bool:
    return not (
        service.site.host or os.environ.get("CONTAINER_HOST") or os.environ.get("CONTAINER_CONNECTION")
    )


def unit(service: Service) -> str:
    is_local, name = _is_local(service), service.name
    podman = _quoted((is_local and shutil.which("podman")) or "podman")
    variables = [f"{each}={os.environ[each]}" for each in _SETTINGS if is_local and each in os.environ]
    lines = [
        "[Unit]",
        f"Description=Start {name} after a reboot (written by kiln)",
        "Wants=network-online.target",
        "After=network-online.target remote-fs.target nvidia-persistenced.service nvidia-cdi-refresh.service",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=oneshot",
        "RemainAfterExit=yes",
        *(f"Environment={_quoted(variable)}" for variable in variables),
        f"ExecStart=-{podman} start --all --filter name=^{name}.proxy$$",
        f"ExecStart={podman} start --all --filter name=^{name}$$",
        f"ExecStart=-{podman} start --all --filter label={spec.SLEEPER_LABEL}={name}",
        f"ExecStop={podman} stop --ignore {name} {name}.previous",
        f"ExecStop={podman} stop --ignore --time=1 {name}.proxy",
        f"TimeoutStopSec={service.stop_seconds + 30}",
        "# The GPUs' device files may not be there yet.",
        "Restart=on-failure",
        "RestartSec=10",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "".join(f"{line}\n" for line in lines)


def _systemctl(service: Service) -> Client | None:
    """None unless the containers are on this machine, and systemd runs it."""
    client = Client(["systemctl", *(["--user"] if os.geteuid() else [])])
    is_there = _is_local(service) and shutil.which("systemctl") and client.call("show-environment").ok
    return client if is_there else None


def is_missing(service: Service) -> bool:
    """Whether the unit could be enabled, and is not."""
    systemctl = _systemctl(service)
    return bool(systemctl and not systemctl.call("is-enabled", f"{service.name}.service").ok)


def install(service: Service) -> None:
    name = f"{service.name}.service"
    try:
        if (systemctl := _systemctl(service)) is None:
            raise KilnError("kiln cannot reach its machine's systemd")
        own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")
        path = (own if os.geteuid() else Path("/etc/systemd/system")) / name
        if not (path.exists() and path.read_text("utf-8") == unit(service)):
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write(path, unit(service))
        systemctl.must("enable", "--now", name)
        if os.geteuid():  # or a user's units would wait for that user to log in
            Client(["loginctl"]).must("--no-ask-password", "enable-linger")
    except (KilnError, OSError) as error:
        note(
            f"warning: {service.name} returns after a reboot only if {name} is enabled, and {error}. "
            f"`kiln render {service.labels[spec.CHANNEL_LABEL]} --systemd-unit` prints the unit"
        )
