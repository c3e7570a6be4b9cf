"""Write how to run a channel's release, by digest. Reads only the ledger.

`kiln deploy` runs what this prints.
"""

import argparse
import os
import shlex

from kiln.cli import _options, _site
from kiln.deploy import render
from kiln.deploy.nodes import systemd
from kiln.deploy.render import docker
from kiln.errors import UsageError
from kiln.release.ledger import ledger_file
from kiln.system.progress import say

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL", help="or CHANNEL~1 for the release before")
    parser.add_argument(
        "--systemd-unit", action="store_true", help="podman: the unit that starts the server after a reboot"
    )
    _site.add(parser)
    _options.add_ledger(parser)


def run(args: argparse.Namespace) -> int:
    given, (name, steps) = _site.given(args), ledger_file.split_steps(args.channel)
    channel = ledger_file.read(args.ledger).channel(name)
    site = channel.site.with_flags(given)
    service = render.service(channel, channel.pinned(steps), site)
    if args.systemd_unit:
        if site.runtime != "podman":
            raise UsageError(
                f"--systemd-unit does not apply to {site.runtime}, which restarts a server itself"
            )
        print(systemd.unit(service), end="")
        return 0
    if site.runtime == "compose" and os.environ.get("COMPOSE_PROJECT_NAME"):
        say(f"COMPOSE_PROJECT_NAME is set, so give Compose --project-name {service.name}")
    if site.model_volume is None:
        say(f"the weights are expected in {service.model_volume!r}; --model-volume names another place")
    if service.loaded:
        say("this release is in no registry; `kiln deploy` loads it from its bundle")
    if site.runtime in ("docker", "podman"):
        client = shlex.join(docker.client(site.runtime, site.host))
        command = " && ".join(f"{client} {verb} {service.name}" for verb in ("stop", "rm"))
        say(f"if a release is running, first let it finish and free its GPUs: {command}")
        say(f"if `kiln deploy` started it, run `kiln stop {channel.name}`, which frees the address too")
    print(render.rendered(service), end="")
    return 0
