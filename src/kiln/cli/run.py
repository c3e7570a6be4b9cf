"""Build an image and serve it on this machine, with no registry and no ledger.

It prints the server's first reply, and serves until Ctrl-C. What follows -- goes to the server.
With no weights it serves a small GLM on the hollow GPU, which runs anywhere and computes nothing.
"""

import argparse
import shlex
from contextlib import suppress

from kiln.cli import _local
from kiln.deploy import loading, local
from kiln.deploy.render import Service, spec
from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.system.progress import say
from kiln.system.text import printable_lines

GROUP = "build"
REST = "ARGS"

_HOLLOW = (
    "no --model-volume was given, so this is a small GLM with no weights, on a GPU that computes nothing. "
    "Its replies mean nothing"
)


def configure(parser: argparse.ArgumentParser) -> None:
    settings = dict.fromkeys(("--bind", "--no-api-key", "--load-timeout"))
    gpus = "default: as many as the server's flags take, or one hollow GPU"
    _local.add(parser, {**settings, "--port": f"default: {spec.PORT}", "--gpus": gpus})
    parser.add_argument("--model", metavar="NAME", help="the name that requests give the model")
    parser.add_argument("--prompt", default="Hello!", metavar="TEXT", help="the first request's message")
    parser.add_argument("--once", action="store_true", help="stop after the first reply")


def _address(service: Service) -> str:
    host = f"[{service.bind}]" if ":" in service.bind else service.bind
    return f"{'https' if service.tls else 'http'}://{host}:{service.port}/v1"


def run(args: argparse.Namespace) -> int:
    launch = Launch.from_options(args.model, None, shlex.join(args.rest), args.env, stored=False)
    port = launch.serve_flags().checked().number("port", spec.PORT)
    site = _local.site(args)
    local.check(site, launch)
    engine, name = local.engine_for(site), f"kiln-run-{site.port or port}"
    local.require_free(engine, name)
    with _local.built(args) as (layout, image):
        service = local.server(name, image, site, launch)
        loading.load_layout(engine, layout, image, service.image)
    say(f"starting {image.digest} under {engine.runtime}")
    with local.serving(engine, service) as server:
        reply = server.first_reply(args.prompt)
        if not local.has_weights(site, launch):
            say(_HOLLOW)
        print(f"reply: {printable_lines(reply)}", flush=True)
        if not args.once:
            with suppress(KeyboardInterrupt):
                say(f"serving at {_address(service)}; Ctrl-C stops it")
                if status := server.client.wait():
                    raise KilnError(f"the server ended with status {status}")
    return 0
