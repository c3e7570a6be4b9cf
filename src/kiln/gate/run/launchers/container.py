"""Both sides in docker or podman, started as `kiln deploy` would start them."""

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from urllib.parse import urlsplit

from kiln.deploy import loading, questions
from kiln.deploy.engine import Engine
from kiln.deploy.proxy.container import SUFFIX
from kiln.deploy.render import Service, spec
from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.gate.measure import bench
from kiln.gate.plan.model import Plan
from kiln.gate.run.launchers.base import TRACES, Launcher
from kiln.gate.run.shell import Shell
from kiln.gate.side import Side
from kiln.release.ledger import profile
from kiln.release.ledger.site import Site
from kiln.release.oci.names import Reference
from kiln.release.weights.listing import Listing
from kiln.system.programs import Finished


class Container(Launcher):
    """The pinned release's own container is only ever stopped and started, so it comes back as it was."""

    writes_command_line = True
    how_to_show = "Does the site's --extra-args replace it?"

    def __init__(
        self, plan: Plan, shell: Shell, baseline: Side, candidates: Sequence[Side], pinned: Service
    ) -> None:
        super().__init__(plan, shell, baseline, candidates)
        server, site = plan.server, pinned.site
        self._engine = Engine(server.runtime, run=shell.run)
        volume = server.model_volume or (pinned.model_path if site.runtime != "kubernetes" else None)
        if "/" in server.model_volume:
            volume = str(shell.folder.absolute() / server.model_volume)
        self._pinned = replace(
            pinned,
            name=server.container or pinned.name,
            model_path=volume,
            site=replace(site, host=None) if site.runtime == server.runtime else Site(gpus=site.gpus),
        )
        # No channel's container has a dot in its name.
        self._trial, self._client = f"{pinned.name}.gate", f"{pinned.name}.gate-load"
        self._vacated = False
        # Of another image, nothing says that its vLLM has the flag.
        self.profiles = self.profiles and all(side.record for side in self.sides)
        self.runs_jobs = True
        # The load generator's image. One broken arm must not take it from the others.
        self._loader = baseline if len(candidates) > 1 and baseline.record else candidates[0]
        for pair in combinations(self.sides, 2):
            self._refuse_one_folder_for_two_checkpoints(pair)
        self._require_reachable_sides()

    def claims(self) -> list[str]:
        return [*super().claims(), *(f"the container {name}" for name in (self._pinned.name, self._trial))]

    def look(self) -> None:
        engine, name = self._engine, self._pinned.name
        engine.require()
        seen, pinned_id = engine.inspect(name), self._image_id(self.baseline)
        if seen and self.plan.spare:
            if seen.running:
                raise KilnError(
                    f"server.spare is set, but production's container {name} runs on this machine"
                )
        elif seen and seen.image_id != pinned_id:
            raise KilnError(
                f"the container {name} is not the pinned release, {self.baseline.image}; "
                "deploy that first (`kiln deploy`), or name the right one in server.container"
            )
        elif not seen:
            for other in engine.listed():
                if other.image_id == pinned_id and other.name not in (self._trial, self._client):
                    raise KilnError(
                        f"the pinned release runs as {other.name}, not {name}; "
                        "name it in server.container, so that kiln may stop it to free the GPUs"
                    )
            if self.plan.container:
                raise KilnError(f"server.container is {name}, but {self.plan.runtime} has no such container")
        self.stops_production = bool(seen) and not self.plan.spare

    def prepare(self) -> None:
        self._remove_ours()
        for side in self.sides:
            if side.bundle and not self._image_id(side):
                loading.load(self._engine, Path(side.bundle), Reference.parse(side.image))
            self._engine.pull(Reference.parse(side.image), self.plan.start_timeout_s)
            volume = self._service(side).model_volume
            if volume.startswith("/") and self._is_local and not _may_be_folder(volume):
                raise KilnError(f"the {side.name}'s weights should be in {volume}; set server.model_volume")

    def bench_command(self) -> list[str]:
        return self.plan.bench or self._engine.job(
            self._service(self._loader),
            self._client,
            "vllm",
            ["bench", "serve"],
            env=[*bench.ENVIRONMENT, "OPENAI_API_KEY"],
            network="host",
        )

    def tokenizer(self) -> str:
        on_host = self._service(self._loader).model_volume
        return self.plan.tokenizer or (
            on_host if self.plan.bench else self._loader.site_flags.model or spec.MODEL
        )

    def start(self, side: Side) -> None:
        self._engine.launch(self._service(side))

    def run_job(self, side: Side, command: Sequence[str]) -> Finished:
        """The entry point runs a command that stands where the model would."""
        service = self._service(side)
        launch = Launch(args=tuple(command), env=side.launch.env)
        self._engine.create(replace(service, launch=launch, model_path=service.model_volume))
        return self._engine.client.call("start", "--attach", self._trial, timeout=self.plan.work_timeout_s)

    def stop(self) -> None:
        self._remove_ours()
        if self.stops_production and not self._vacated:
            self._engine.stop(self._pinned.name)
            # No request waits as long as a gate takes, and the trial may need the address.
            self._engine.stop(self._pinned.name + SUFFIX, at_once=True)
            self._vacated = True
        self.wait_until_silent()

    def identify(self, side: Side, *, record: bool = True) -> list[str] | None:
        seen = self._engine.inspect(self._trial)
        if not seen or not seen.running:
            return None
        return [side.digest if seen.image_id == self._image_id(side) else f"the image {seen.image_id}"]

    def describe(self, side: Side) -> str:
        if (seen := self._engine.inspect(self._trial)) is None:
            return ""
        service, launch = self._service(side), side.launch
        words = [*seen.args, *(f"{name}={value}" for name, value in seen.env.items())]
        # A volume's name cannot spell a model's or a revision's, so it is its being their own that counts.
        others = (
            (launch.model, replace(launch, model="x")),
            (launch.revision, replace(launch, revision="x")),
        )
        if _same_place(seen.model_volume, service.model_volume):
            words += [
                name
                for name, other in others
                if name and replace(service, launch=other).model_volume != service.model_volume
            ]
        return "\n".join([*words, seen.model_volume or ""])

    def weight_faults(self, listing: Listing) -> list[str] | None:
        return questions.weight_faults(partial(self._engine.python_in, self._trial), listing)

    def logs(self, side: Side) -> Finished:
        return self._engine.logs(self._trial)

    def fetch_traces(self, side: Side, folder: Path) -> None:
        self._engine.client.must("cp", f"{self._trial}:{TRACES}/.", str(folder))
        self._engine.client.call("exec", self._trial, "rm", "-r", TRACES)  # the volume outlives the run

    def restore(self, pinned: Side) -> None:
        self._remove_ours()
        name = self._pinned.name
        self._engine.start(name)
        if self._engine.inspect(name + SUFFIX):
            self._engine.start(name + SUFFIX)
        seen = self._engine.inspect(name)
        if not (seen and seen.running and seen.image_id == self._image_id(pinned)):
            raise KilnError(f"the container {name} is not running {pinned.image}; run `kiln deploy`")
        if seen.address and not self._pinned.tls:  # none on the host's network, where the port is unknown
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(seen.address[0], seen.address[0])
            self.wait_until_healthy(
                f"http://{f'[{host}]' if ':' in host else host}:{seen.address[1]}",
                lambda: bool((now := self._engine.inspect(name)) and now.running),
            )

    def _service(self, side: Side) -> Service:
        url, site = urlsplit(self.plan.url), self._pinned.site
        bind = "127.0.0.1" if url.hostname in (None, "localhost") else str(url.hostname)
        port, args = url.port or (443 if url.scheme == "https" else 80), self.trial_arguments(side)
        if site.on_host_network:
            args = (*args, f"--host={bind}", f"--port={port}")
        named = self.plan.gpus if self.plan.gpus >= 0 else site.gpus
        return replace(
            self._pinned,
            name=self._trial,
            image=Reference.parse(side.image),
            # The volume outlives the run, and must not keep the replayed calls.
            launch=replace(side.launch, args=args, env={"KILN_HISTORY_STORE": "0", **side.launch.env}),
            confined=side.record is not None,
            profile=profile.runtime_flags(side.record),
            gpus=profile.gpus(side.record, side.launch) if named is None else named,
            bind=bind,
            port=port,
            cache=None,  # one of its own, so that it cannot spoil the pinned release's
            labels={},
            restart=False,  # a crash must show, and a reboot must not revive it
        )

    def _require_reachable_sides(self) -> None:
        """A side that kiln cannot reach would keep production down for a whole time-out, and then fail."""
        for side in self.sides:
            service = self._service(side)
            if service.tls != (urlsplit(self.plan.url).scheme == "https"):
                raise KilnError(
                    f"the {side.name} has {'' if service.tls else 'no '}--ssl-certfile, and server.url "
                    f"is {self.plan.url}. Either both sides use TLS, at an address that their certificate "
                    "names, or neither does"
                )
        try:
            ipaddress.ip_address(service.bind)
        except ValueError:
            if not service.site.on_host_network:
                raise KilnError(
                    f"a port is published only on an IP address, and server.url has {service.bind}"
                ) from None

    def _refuse_one_folder_for_two_checkpoints(self, sides: Sequence[Side]) -> None:
        ours, theirs = (self._service(side).model_volume for side in sides)
        named = {(side.launch.model, side.launch.revision) for side in sides}
        if (
            (len(named) > 1 or len({side.weights for side in sides} - {None}) > 1)
            and _same_place(ours, theirs)
            and len({side.site_flags.model for side in sides}) == 1
        ):
            raise KilnError(
                f"the {sides[0].name} and the {sides[1].name} name different weights, "
                f"but both would mount {ours}; "
                'write {model} and {revision} in server.model_volume, as in "/srv/models/{model}/{revision}"'
            )

    @property
    def _is_local(self) -> bool:
        return not any(os.environ.get(name) for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST"))

    def _remove_ours(self) -> None:
        for name in (self._client, self._trial):
            self._engine.remove(name)

    def _image_id(self, side: Side) -> str | None:
        return self._engine.image_id(Reference.parse(side.image))


def _same_place(first: str | None, second: str) -> bool:
    return first is not None and os.path.realpath(first) == os.path.realpath(second)


def _may_be_folder(path: str) -> bool:
    """A daemon may read what we may not."""
    try:
        return Path(path).is_dir()
    except PermissionError:
        return True
