"""Build an image and open a shell in it, with the server's environment.

What follows -- is run in place of the shell, and its exit status is this command's.
"""

import argparse
import os
from dataclasses import replace

from kiln.cli import _local
from kiln.deploy import loading, local
from kiln.formats.launch import Launch

GROUP = "build"
REST = "COMMAND"


def configure(parser: argparse.ArgumentParser) -> None:
    gpus = "default: as many as the profile takes, or none on a machine with no driver"
    _local.add(parser, {"--gpus": gpus, "--port": "publish the server's port here (default: none)"})


def run(args: argparse.Namespace) -> int:
    launch, site = Launch.from_options(None, None, "", args.env, stored=False), _local.site(args)
    engine = local.engine_for(site)
    gpus = 0 if site.gpus is None and not (site.gpu_ids or local.has_gpu()) else site.gpus
    with _local.built(args) as (layout, image):
        service = local.service(f"kiln-shell-{os.getpid()}", image, site, launch, gpus)
        loading.load_layout(engine, layout, image, service.image)
    # The entry point would take a word that is no program for a model.
    program = ["env", "--", *(args.rest or ["bash"])]
    command = local.shell_command(engine, replace(service, port=site.port or 0), program)
    os.execvp(command[0], command)
