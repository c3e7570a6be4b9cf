"""Docker and podman: each thing that kiln asks of them, from a `Service`."""

import io
import re
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kiln.deploy import waiting
from kiln.deploy.client import QUERY_SECONDS, Client, Run, run_plainly
from kiln.deploy.observed import Difference, Observed, moment, server_flags, server_port, settings_differences
from kiln.deploy.render import Service, docker, spec
from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import stopping
from kiln.formats.schema import Json
from kiln.release.oci.names import Reference
from kiln.system.programs import Finished

PULL_SECONDS = 3600
HALTED = ".stopped"  # ends the name of a container that `kiln stop` has stopped
_PORT_SECONDS = 15
_STOP_TRIES = 20
_PORT_TAKEN = re.compile("address already in use|port is already allocated")
# What a `podman rm` that was killed leaves: an entry with no storage.
_HALF_REMOVED = re.compile("container not known|layer not known|is being removed")
_FIRST_DOCKER_WITH_ZSTD = 23
_ABSENT = re.compile(r"no such (container|image|object)|image not known|failed to find image", re.IGNORECASE)


class Engine:
    def __init__(self, runtime: str, run: Run = run_plainly, host: str | None = None) -> None:
        self.runtime, self.client = runtime, Client(docker.client(runtime, host), run)
        self._images: dict[str, Json] = {}  # by digest, so they never change

    def require(self) -> None:
        """Make sure that the client reaches its engine."""
        self.client.must("ps", "--quiet", record=False)

    def require_zstd(self) -> None:
        """An older Docker fails on kiln's layers only after it has fetched them, and blames the archive."""
        if self.runtime == "docker":
            server = self.client.document(
                self.client.must("version", "--format={{json .Server}}", record=False)
            )
            major = re.match(r"\d+", server["Version"])
            if major and int(major[0]) < _FIRST_DOCKER_WITH_ZSTD and "Podman" not in str(server):
                raise KilnError(
                    f"Docker {server['Version']} cannot read the zstd layers of kiln's images; "
                    f"upgrade it to {_FIRST_DOCKER_WITH_ZSTD} or later, or use podman. No server was touched"
                )

    def logs_to_files(self) -> bool:
        """Whether the engine keeps logs with the default driver, which never rotates them unasked."""
        if self.runtime == "podman":
            return True
        return "json-file" in self.client.must("info", "--format={{.LoggingDriver}}", record=False).output

    def image_id(self, image: Reference) -> str | None:
        found = self._image(image)
        return _bare(found["Id"]) if found else None

    def image_labels(self, image: Reference) -> dict[str, str]:
        return ((self._image(image) or {}).get("Config") or {}).get("Labels") or {}

    def as_held(self, service: Service) -> Service:
        """The service, with its image named as this node knows it."""
        names = (service, replace(service, loaded=not service.loaded))
        return next((each for each in names if self._describe("image", each.image_name)), service)

    def container_words(self, service: Service) -> list[str]:
        """All that follows `run` or `create`."""
        return ["--pull=never", *docker.container_words(self.as_held(service), self.runtime)]

    def pull(self, image: Reference, timeout: float = PULL_SECONDS) -> None:
        """Unless the node has it, in which case no registry is asked."""
        if not self._image(image) and not (said := self.client.call("pull", str(image), timeout=timeout)).ok:
            raise KilnError(self.client.failure(f"pull {image}", said))

    def create(self, service: Service, env: Mapping[str, str] | None = None) -> None:
        """`env` holds values for the variables that the service only names."""
        words = self.container_words(service)
        said = self.client.call("create", *words, env=env)
        # A podman that was killed may have left storage under the name, which only `rm` can see.
        if not said.ok and "already in use" in said.output and not self.inspect(service.name):
            self.client.call("rm", "--force", service.name)
            said = self.client.call("create", *words, env=env)
        if not said.ok:
            self.require()  # a link that has dropped is no fault of the server
            raise ServerFailure(self.client.failure("create", said))

    def start(self, name: str) -> None:
        # A container that has just gone may hold its port for a moment longer.
        for _ in waiting.polling(_PORT_SECONDS):
            said = self.client.call("start", name)
            if said.ok:
                return
            if not _PORT_TAKEN.search(said.output):
                break
        if not ((seen := self.inspect(name)) and seen.running):  # the link may have dropped just after
            raise ServerFailure(self.client.failure("start", said))

    def launch(self, service: Service) -> None:
        """Begin to start it, without waiting for its model to load."""
        self.create(service)
        self.start(service.name)

    def stop(self, name: str, *, at_once: bool = False) -> None:
        """Give it time to finish its requests, whatever time it was created with. It need not exist."""
        seen = self.inspect(name)
        # A server that crashes again and again may be between two runs. podman then lets it start once more.
        for _ in range(_STOP_TRIES):
            if seen is None:
                return
            seconds = 0 if at_once else stopping.stop_seconds(seen.flags)
            self.client.must("stop", "-t", str(seconds), name, timeout=seconds + QUERY_SECONDS)
            before, seen = seen, self.inspect(name)
            if seen and not seen.running and seen.restarts == before.restarts:
                return
        raise KilnError(
            f"{name} starts again each time that it is stopped; does a systemd unit of yours run it?"
        )

    def remove(self, name: str, *, volumes: bool = False) -> None:
        """`volumes` are those that have no name."""
        if self.inspect(name):
            self.client.call("stop", "-t", "0", name)  # `podman rm --force` would sit out the stop time
            said = self.client.call("rm", "--force", *(["--volumes"] if volumes else []), name)
            if not said.ok and self.inspect(name):
                raise KilnError(self.client.failure(f"rm {name}", said))

    def rename(self, name: str, to: str) -> None:
        self.client.must("rename", name, to)

    def put(self, name: str, volume: str, files: Mapping[str, str]) -> None:
        """Write files into a container, which need not run. Any user may change a folder among them."""
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            for path in {path.rpartition("/")[0] for path in files} - {""}:
                folder = tarfile.TarInfo(path)
                folder.type, folder.mode = tarfile.DIRTYPE, 0o777
                archive.addfile(folder)
            for path, text in files.items():
                member = tarfile.TarInfo(path)
                member.size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
        if not (said := self.client.feed(data.getvalue(), "cp", "-", f"{name}:{volume}")).ok:
            raise KilnError(self.client.failure("cp", said))

    def logs(self, name: str) -> Finished:
        return self.client.call("logs", name)

    def inspect(self, name: str) -> Observed | None:
        found = self._describe("container", name)
        return _observed(found) if found else None

    def listed(self, *options: str) -> list[Observed]:
        """With no options, the containers that run."""
        said = self.client.must("ps", "--quiet", *options, record=False)
        ids = re.findall(r"^[0-9a-f]{12,64}$", said.output, re.MULTILINE)
        # One that has gone since makes this fail, but the rest are still printed.
        found = (
            self.client.document(self.client.call("container", "inspect", *ids, record=False)) if ids else []
        )
        return [_observed(container) for container in found]

    def differences(self, service: Service, seen: Observed) -> list[Difference]:
        wanted = self._image(service.image)
        same = wanted is not None and _bare(wanted["Id"]) == seen.image_id
        actual = (wanted if same else self._describe("image", seen.image_id)) or {}
        found = []
        if not same:
            digests = sorted({name.rpartition("@")[2] for name in actual.get("RepoDigests") or ()})
            found.append(Difference("digest", service.image.digest, " or ".join(digests) or seen.image))
        config, added = actual.get("Config") or {}, _added_variables(service)
        # podman 4 gives a container's entry point as one string.
        ours, theirs = " ".join(config.get("Entrypoint") or ()), " ".join(seen.entrypoint)
        if ours != theirs and not any(
            word.startswith("--entrypoint") for word in service.site.extra_args or ()
        ):
            found.append(Difference("flags", f"the entry point {ours}", f"the entry point {theirs}"))
        image_env = _variables(config)
        if seen.asked_for is not None:  # any other variable is from a CDI spec or from podman's own settings
            kept = {name: value for name, value in seen.env.items() if name in seen.asked_for}
            seen = replace(seen, env=image_env | kept)
        return found + settings_differences(service, seen, image_env, added)

    def job(
        self,
        service: Service,
        name: str,
        program: str,
        args: Sequence[str],
        *,
        env: Sequence[str] = (),
        network: str = "none",
    ) -> list[str]:
        """The command that runs another program of the image, with the weights and no GPU."""
        options = ["--pull=never", "--name", name, "--network", network]
        options += [word for variable in env for word in ("--env", variable)]
        words = docker.job_words(self.as_held(service), self.runtime, program, options)
        return [*self.client.command, "run", *words, *args]

    def python_in(self, name: str, args: list[str], seconds: float | None) -> Finished:
        return self.client.call("exec", name, "python3", *args, timeout=seconds, record=False)

    def _image(self, image: Reference) -> Json | None:
        return self._describe("image", str(image)) or self._describe("image", image.loaded_name)

    def _describe(self, kind: str, name: str) -> Json | None:
        """None only if the engine says that there is no such thing, and never because it is silent."""
        if name in self._images:
            return self._images[name]
        said = self.client.call(kind, "inspect", name, record=False)
        if said.ok:
            found: Json = self.client.document(said)[0]
            if "@" in name:
                self._images[name] = found
            return found
        if kind == "container" and _HALF_REMOVED.search(said.output):
            self.client.call("rm", "--force", name)
            return None
        if _ABSENT.search(said.output):
            return None
        raise KilnError(self.client.failure(f"{kind} inspect", said))


def _bare(identifier: str) -> str:
    return identifier.removeprefix("sha256:")


def _variables(config: Json) -> dict[str, str]:
    return {
        name: value
        for name, equals, value in (item.partition("=") for item in config.get("Env") or ())
        if equals
    }


def _added_variables(service: Service) -> set[str] | None:
    text = f"{service.site.extra_args or ''} {service.site.patch or ''}"
    return (
        None if re.search("env[-_](file|host)", text) else set(re.findall(r"\w+", text.replace("'-e", " ")))
    )


def _is_server(entrypoint: Sequence[str], args: Sequence[str]) -> bool:
    command = f"{entrypoint} {' '.join(args)}"
    return "bench" not in args and bool(re.search(r"vllm.*(serve|api_server)|kiln.*serve|--model\b", command))


def _observed(container: Json) -> Observed:
    config, state = container["Config"], container["State"]
    args, entrypoint = tuple(config.get("Cmd") or ()), config.get("Entrypoint") or ()
    mounts = {
        mount["Destination"]: mount.get("Name") if mount.get("Type") == "volume" else mount.get("Source")
        for mount in container.get("Mounts") or ()
    }
    bindings = {
        inner: [
            (item.get("HostIp") or "0.0.0.0", int(item["HostPort"]))
            for item in items or ()
            if str(item.get("HostPort")).isdigit()
        ]
        for inner, items in (container["HostConfig"].get("PortBindings") or {}).items()
    }
    labels = config.get("Labels") or {}
    route = spec.Route.parse(labels.get(spec.ROUTE_LABEL, ""))
    on_host_network = container["HostConfig"].get("NetworkMode") == "host"
    own_args = route.flags if route and on_host_network else ()
    args = args[: len(args) - len(own_args)]
    port = server_port(server_flags(args, labels))
    served = bindings.get(f"{port}/tcp")
    published = [address for addresses in bindings.values() for address in addresses]
    if route:
        served = [(route.host, route.port)]
        published = [*served, *published]
    if on_host_network:
        everywhere = [("0.0.0.0", port)] if _is_server(entrypoint, args) else []
        served, published = None, published if route else everywhere
    restarts = container.get("RestartCount", 0)
    ending = (
        "was killed for lack of memory"
        if state.get("OOMKilled")
        else f"exited with status {state.get('ExitCode')}"
    )
    running = bool(state["Running"]) and not state.get("Restarting")
    name, command = container["Name"].removeprefix("/"), " ".join(config.get("CreateCommand") or ())
    # 143 is SIGTERM's. A runtime that still wants the server up shows it as restarting.
    was_told = state.get("StoppedByUser") or (
        state.get("ExitCode") in (0, 143) and not state.get("Restarting")
    )
    return Observed(
        name=name,
        running=running,
        restarts=restarts,
        image=container.get("ImageName") or config.get("Image", ""),
        image_id=_bare(container["Image"]),
        args=args,
        env=_variables(config),
        labels=labels,
        route=route,
        own_args=own_args,
        address=served[0] if served else None,
        model_volume=mounts.get(spec.MODEL),
        cache_volume=mounts.get(spec.CACHE),
        created=moment(container["Created"]),
        state="is running" if running else "has never run" if state.get("Status") == "created" else ending,
        entrypoint=(entrypoint,) if isinstance(entrypoint, str) else tuple(entrypoint),
        published=tuple(published),
        id=container["Id"],
        has_crashed=not (running or was_told),
        is_halted=name.endswith(HALTED),
        restart_policy=(container["HostConfig"].get("RestartPolicy") or {}).get("Name", ""),
        asked_for=frozenset(re.findall(r"\w+", command.replace(" -e", " ")))
        if re.search(r" (create|run) ", command) and not re.search("--env-(file|host)", command)
        else None,
    )
