"""Options that several commands share."""

import argparse
import json
import os
from pathlib import Path

from kiln.formats.launch import Launch

REF = "an OCI layout folder, a bundle, REPO@sha256:DIGEST, a channel, or CHANNEL~1 for the release before"


class Once(argparse.Action):
    """For an option that a user may take to be repeatable, where argparse would keep only the last."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: object,
        flag: str | None = None,
    ) -> None:
        if getattr(args, self.dest) not in (None, value):
            parser.error(f"{flag} may be given only once")
        setattr(args, self.dest, value)


def add_ledger(parser: argparse.ArgumentParser) -> None:
    default = Path(os.environ.get("KILN_LEDGER") or "releases.jsonl")
    parser.add_argument(
        "--ledger",
        type=Path,
        default=default,
        metavar="PATH",
        help="default: $KILN_LEDGER, or releases.jsonl",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_plain_http(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plain-http",
        action="store_true",
        help="allow a registry with no TLS, or with an unchecked certificate",
    )


def add_reading(parser: argparse.ArgumentParser) -> None:
    """For a command that takes a REF and reports."""
    add_ledger(parser)
    add_plain_http(parser)
    add_json(parser)


def add_public_key(parser: argparse._ActionsContainer, flag: str, words: str) -> None:
    parser.add_argument(flag, action=Once, type=Path, metavar="PUBLIC_KEY", help=words)


def add_authorship(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--reason", default="", metavar="TEXT", help="why, for the ledger")
    parser.add_argument(
        "--by", metavar="NAME", help="who, for the ledger (default: your git email, or your login)"
    )


def add_launch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="the model's name (default: as the channel has it)")
    parser.add_argument(
        "--model-revision", metavar="REVISION", help="the revision of its weights (default: likewise)"
    )
    parser.add_argument(
        "--serve-args",
        action="append",
        default=[],
        metavar="TEXT",
        help="more arguments for the server, as in --serve-args='--seed 1'",
    )
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the server; repeatable",
    )


def launch(args: argparse.Namespace) -> Launch:
    return Launch.from_options(args.model, args.model_revision, " ".join(args.serve_args), args.env)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_result(args: argparse.Namespace, document: object, *lines: object) -> None:
    """The document with --json, and otherwise the lines."""
    if args.json:
        print_json(document)
    else:
        for line in lines:
            print(line, flush=True)
