"""What `deploy` and `rollback --deploy` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.cli import _site

if TYPE_CHECKING:
    from kiln.deploy.rollout import Rollout

OPTIONS = ("bundle", "every_byte", "replace")


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bundle", type=Path, metavar="FILE", help="load the image from here if the node lacks it"
    )
    parser.add_argument(
        "--every-byte", action="store_true", help="hash all of the weights, and not only samples"
    )
    parser.add_argument(
        "--replace", metavar="NAME", help="take over from this server, which this ledger did not start"
    )
    _site.add(parser)


def rollout(args: argparse.Namespace, *, restart: bool = False, is_rollback: bool = False) -> Rollout:
    from kiln.deploy.rollout import Options, Rollout  # a plain rollback need not load the runtimes

    options = Options(
        flags=_site.given(args),
        offline=args.offline,
        bundle=args.bundle,
        every_byte=args.every_byte,
        replace=args.replace,
        restart=restart,
        reason=args.reason,
        by=args.by,
        is_rollback=is_rollback,
        names_release=is_rollback and args.to is not None,
    )
    return Rollout(args.ledger, args.channel, options)
