"""A built image on this machine, with no registry and no ledger: what `kiln run` and `kiln shell` start."""

import os
import resource
import shlex
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from subprocess import Popen

from kiln.build.setup import podman
from kiln.deploy import questions, waiting
from kiln.deploy.engine import Engine
from kiln.deploy.pinning.pinning import BUNDLED
from kiln.deploy.render import Service, spec
from kiln.errors import KilnError, UsageError
from kiln.formats.launch import Launch
from kiln.formats.secrets import API_KEY
from kiln.release.ledger import profile
from kiln.release.ledger.site import Site
from kiln.release.oci.image import Image
from kiln.release.oci.names import Reference
from kiln.system import programs

_HOLLOW_RANKS = (1, 2, 4, 8)
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_MOST_THREADS = 32768  # podman lowers its own limit to this, where it may not raise it
_CACHE_VOLUME, _EMPTY_VOLUME = "kiln-run-cache", "kiln-run-no-weights"


def find_runtime() -> str:
    """Docker if it answers this user, and otherwise podman."""
    with suppress(KilnError):
        Engine("docker").require()
        return "docker"
    return "podman"


def engine_for(site: Site) -> Engine:
    """podman is installed if it is missing."""
    if site.runtime == "podman" and not shutil.which("podman"):
        podman.install("slirp4netns")
    engine = Engine(site.runtime)
    engine.require()
    engine.require_zstd()
    return engine


def has_gpu() -> bool:
    return any(Path(device).exists() for device in _DRIVERS)


def has_weights(site: Site, launch: Launch) -> bool:
    asked = launch.serve_flags()
    return bool(site.model_volume or asked.model or asked.config)


def check(site: Site, launch: Launch) -> None:
    """Refuse what cannot be served here, before minutes go into a build."""
    if not has_weights(site, launch):
        if site.gpu_ids or site.gpus not in (None, *_HOLLOW_RANKS):
            raise UsageError(
                "with no --model-volume the GPUs are hollow: --gpus takes 1, 2, 4 or 8, and --gpu-ids nothing"
            )
        if any(name.endswith("-parallel-size") for name in launch.serve_flags().values):
            raise UsageError(
                "with no --model-volume the small GLM is cut for its ranks; give them as --gpus N"
            )
    elif site.gpus is None and not has_gpu():
        raise KilnError(
            "this machine has no NVIDIA driver, so it cannot serve weights; "
            "name none, and the small GLM is served on the hollow GPU"
        )


def _own_limits() -> list[str]:
    files, threads = (resource.getrlimit(kind)[1] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC))
    threads = _MOST_THREADS if threads == resource.RLIM_INFINITY else min(threads, _MOST_THREADS)
    return [f"--ulimit=nofile={files}:{files}", f"--ulimit=nproc={threads}:{threads}"]


def service(name: str, image: Image, site: Site, launch: Launch, gpus: int | None) -> Service:
    """With `gpus` None, it gets as many as its flags take."""
    own = profile.runtime_flags(image.record)
    if site.runtime == "podman":
        # podman's own limits are above what a confined host may grant, and its bridge needs the firewall.
        more = [] if site.options("--ulimit") else _own_limits()
        if shutil.which("slirp4netns") and not site.options("--network", "--net"):
            more.append("--network=slirp4netns")
        site = replace(site, extra_args=[*more, *(site.extra_args or ())])
    return Service(
        name,
        Reference(BUNDLED, image.digest),
        launch,
        model_path=site.model_volume or _EMPTY_VOLUME,
        port=site.port or launch.serve_flags(own).number("port", spec.PORT),
        bind=site.bind or Service.bind,
        gpus=profile.gpus(image.record, launch) if gpus is None else gpus,
        cache=site.cache_volume or _CACHE_VOLUME,
        restart=False,
        site=site,
        loaded=True,
        profile=own,
    )


def server(name: str, image: Image, site: Site, launch: Launch) -> Service:
    """The site's weights on its GPUs, or with no weights the small GLM on the hollow GPU."""
    if has_weights(site, launch):
        found = service(name, image, site, launch, site.gpus)
    else:
        hollow = ("kiln-hollow-gpu", "/tmp/hollow", str(site.gpus or 1), "kiln-serve", "MODEL")
        launch = replace(launch, model=launch.model or "small-glm", args=(*hollow, *launch.args))
        found = service(name, image, site, launch, 0)
    if found.demands_key and not os.environ.get(API_KEY):
        raise UsageError(f"others could reach this server; set {API_KEY}, or allow that with --no-api-key")
    return found


def shell_command(engine: Engine, service: Service, command: Sequence[str]) -> list[str]:
    """The entry point runs `command` with the server's environment."""
    service = replace(service, launch=replace(service.launch, args=()))
    words = engine.container_words(service)[: -len(service.arguments)]
    terminal = ["--tty"] if os.isatty(0) and os.isatty(1) else []
    return [*engine.client.command, "run", "--rm", "--interactive", *terminal, *words, *command]


def require_free(engine: Engine, name: str) -> None:
    if (seen := engine.inspect(name)) and seen.running:
        stop = shlex.join([*engine.client.command, "stop", name])
        raise KilnError(
            f"an earlier `kiln run` still serves on this port; give another --port, or run `{stop}`"
        )
    engine.remove(name)


@dataclass(frozen=True)
class Running:
    engine: Engine
    service: Service
    client: "Popen[bytes]"

    def first_reply(self, prompt: str) -> str:
        """Wait until the server has started, and ask it."""
        name, flags = self.service.name, self.service.flags
        python = partial(self.engine.python_in, name)
        for _ in waiting.polling(self.service.load_seconds):
            if self.client.poll() is not None:
                raise KilnError("the server ended before it had started; the cause is above")
            with suppress(KilnError):  # the container is not there yet, or has just ended
                if not questions.server_fault(python, flags, "health", min(60, self.service.load_seconds)):
                    break
        else:
            raise KilnError(f"the server did not start in {self.service.load_seconds} s; see --load-timeout")
        return questions.reply(python, flags, prompt)


@contextmanager
def serving(engine: Engine, service: Service) -> Iterator[Running]:
    """The server's log goes to standard error. Leaving the block removes the container, as a signal does."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    command = [*engine.client.command, "run", "--rm", *engine.container_words(service)]
    with programs.started(command, stdout=2, own_group=True) as client:
        try:
            yield Running(engine, service, client)
        finally:
            if client.poll() is None:
                engine.remove(service.name)
                client.wait()
