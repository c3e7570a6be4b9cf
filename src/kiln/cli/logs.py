"""Print the log of a channel's server, be it running, starting, stopped or crashed."""

import argparse

from kiln.cli import _options, _site
from kiln.deploy import render
from kiln.deploy.nodes import node_for
from kiln.errors import KilnError, UsageError
from kiln.release.ledger import ledger_file
from kiln.system import programs

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until Ctrl-C")
    parser.add_argument("--tail", type=int, metavar="LINES", help="only so many of the last lines")
    parser.add_argument(
        "--previous", action="store_true", help="Kubernetes: the log from before the last restart"
    )
    _site.add_place(parser)
    _options.add_ledger(parser)


def run(args: argparse.Namespace) -> int:
    channel = ledger_file.read(args.ledger).channel(args.channel)
    site = channel.site.with_flags(_site.given(args))
    if args.previous and site.runtime != "kubernetes":
        raise UsageError(f"--previous does not apply to {site.runtime}, whose log goes on across restarts")
    if (args.tail or 0) < 0:
        raise UsageError("--tail must be at least 0")
    node = node_for(render.service(channel, site=site))
    options = [] if args.tail is None else [f"--tail={args.tail}"]
    options += [f"--{flag}" for flag in ("follow", "previous") if getattr(args, flag)]
    if (words := node.log_words(options)) is None:
        raise KilnError(f"{site.runtime} has no server of {channel.name}, and so no log")
    try:
        with programs.started([*node.client.command, *words], stderr=programs.STDOUT) as client:
            return int(client.wait() != 0)
    except KeyboardInterrupt:
        return int(not args.follow)
