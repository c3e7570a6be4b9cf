"""One `docker run` or `podman run` command."""

import csv
import io
import shlex
from collections.abc import Sequence

from kiln.deploy.render import spec
from kiln.deploy.render.spec import Service
from kiln.formats.secrets import API_KEY


def _mount(source: str, target: str, *options: str) -> str:
    """--mount takes one CSV record. --volume cannot carry a colon, and would create a mistyped folder."""
    kind = "bind" if source.startswith("/") else "volume"
    record = io.StringIO()
    csv.writer(record).writerow([f"type={kind}", f"source={source}", f"target={target}", *options])
    return record.getvalue().removesuffix("\r\n")


def _model_access(service: Service, runtime: str) -> list[list[str]]:
    # Under SELinux a confined container may open neither the GPUs nor the host's folders.
    unlabelled = runtime == "podman" and service.site.selinux != "keep"
    # podman 4.3 knows the long spelling only for a folder.
    read_only = "ro" if runtime == "podman" and not service.model_volume.startswith("/") else "readonly"
    return [
        ["--mount", _mount(service.model_volume, spec.MODEL, read_only)],
        *([["--security-opt", "label=disable"]] if unlabelled else []),
    ]


def _logging(service: Service, runtime: str) -> list[list[str]]:
    if not service.rotates_logs or service.site.options("--log-driver", "--log-opt"):
        return []
    if runtime == "podman":  # it keeps one file, or else leaves the log to the journal
        return [["--log-opt", f"max-size={spec.LOG_MEGABYTES * spec.LOG_FILES}mb"]]
    limits = ["--log-opt", f"max-size={spec.LOG_MEGABYTES}m", "--log-opt", f"max-file={spec.LOG_FILES}"]
    return [["--log-driver", "json-file", *limits]]


def _lines(service: Service, runtime: str) -> list[list[str]]:
    """All that follows `run` or `create`."""
    host, port = service.published
    address = f"[{host}]" if ":" in host else host
    lines = [["--name", service.name], ["--restart", "unless-stopped" if service.restart else "no"]]
    if runtime == "podman":
        lines += [["--device", f"nvidia.com/gpu={index}"] for index in service.gpu_ids or range(service.gpus)]
        # podman allows 2,048 threads, and each rank starts several pools as wide as the machine.
        lines += [["--pids-limit", "-1"]]
    else:
        chosen = f'"device={",".join(ids)}"' if (ids := service.gpu_ids) else str(service.gpus)  # a CSV field
        lines += [["--gpus", chosen]] if service.gpus else []
        lines += [["--ulimit", "memlock=-1"]]  # for pinned memory; rootless podman may not raise it
    lines += [
        ["--shm-size", f"{service.shared_memory_gib}g"],
        *([["--publish", f"{address}:{port}:{service.container_port}"]] if port else []),
        *_model_access(service, runtime),
        ["--mount", _mount(service.cache_volume, spec.CACHE)],
        ["--stop-timeout", str(service.stop_seconds)],
        *_logging(service, runtime),
    ]
    if service.restart:  # a gate's server is watched by the gate, and must get no request but the gate's
        lines += [["--health-cmd", shlex.join(service.health_check)]]
        lines += [["--health-start-period", f"{service.load_seconds}s"]]
    if service.confined:
        # Compilers load what they build in /tmp, and Docker's tmpfs is noexec by default.
        lines += [["--read-only", "--tmpfs", "/tmp:rw,exec,mode=1777"]]
        lines += [["--cap-drop", "ALL", "--security-opt", "no-new-privileges"]]
    lines += [["--env", name] for name in service.secret_names]
    lines += [["--env", f"{name}={value}"] for name, value in service.env.items()]
    lines += [["--label", f"{name}={value}"] for name, value in service.all_labels.items()]
    lines += [service.site.extra_args] if service.site.extra_args else []
    return [*lines, [service.image_name], service.command]


def client(runtime: str, host: str | None) -> list[str]:
    """The client, aimed at a URL or at one of the user's named contexts."""
    by_url, by_name = ("--url", "--connection") if runtime == "podman" else ("--host", "--context")
    return [runtime, by_url if "://" in host else by_name, host] if host else [runtime]


def container_words(service: Service, runtime: str) -> list[str]:
    return [word for line in _lines(service, runtime) for word in line]


def limits(service: Service) -> list[str]:
    """A host that cannot grant the runtime's default limits starts no container without the site's."""
    return [f"--ulimit={limit}" for limit in service.site.options("--ulimit")]


def job_words(service: Service, runtime: str, program: str, options: Sequence[str]) -> list[str]:
    """What follows `run`, for another program of the image that sees the weights as the server would."""
    access = [word for line in _model_access(service, runtime) for word in line]
    # Root without its capabilities cannot read everything.
    access += ["--cap-drop", "ALL"] if service.confined else []
    return ["--rm", *options, *access, *limits(service), "--entrypoint", program, service.image_name]


def command(service: Service, runtime: str) -> str:
    lines = [[*client(runtime, service.site.host), "run", "--detach"], *_lines(service, runtime)]
    is_guarded = service.demands_key and not service.site.options("--env-file")
    guard = f'export {API_KEY}="{spec.REQUIRED_KEY}" &&\n' if is_guarded else ""
    return guard + " \\\n  ".join(map(shlex.join, lines)) + "\n"
