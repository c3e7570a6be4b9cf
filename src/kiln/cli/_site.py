"""The flags that say where and how a channel runs, shared by site, render, deploy, rollback and status."""

import argparse
import ipaddress
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kiln.cli import _options
from kiln.errors import UsageError
from kiln.formats.schema import Json
from kiln.release.ledger import site
from kiln.system.progress import note

# The flags of a command that takes only some, each with its help if that differs. None is all of them.
Chosen = Mapping[str, str | None] | None


def _volume(text: str) -> str:
    if "/" in text:
        return os.path.normpath(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111 (never raises)
    if not re.fullmatch(site.VOLUME_NAME, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a volume's name; write ./{text} for a folder")
    return text


def _model_volume(text: str) -> str:
    for word in re.findall(r"\{\w+\}", text):
        if word not in site.PLACEHOLDERS:
            note(f"warning: {word} stays as it is; kiln fills in only {' and '.join(site.PLACEHOLDERS)}")
    return _volume(text)


def _cache_volume(text: str) -> str:
    if word := next((word for word in site.PLACEHOLDERS if word in text), None):
        raise argparse.ArgumentTypeError(f"{word} is filled in only in --model-volume")
    return _volume(text)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it cannot be split as a shell would: {error}") from error


def _group(parser: argparse.ArgumentParser, title: str, only: Chosen) -> Callable[..., None]:
    group = parser.add_argument_group(title) if only is None else parser

    def add_flag(flag: str, **how: Any) -> None:
        if only is None:
            group.add_argument(flag, **how)
        elif flag in only:
            group.add_argument(flag, **{**how, "help": only[flag] or how.get("help")})

    return add_flag


def add_place(parser: argparse.ArgumentParser, only: Chosen = None) -> None:
    """Only the settings that say where a server is."""
    every = _group(parser, "where the server is (`kiln site` stores these, and a flag wins)", only)
    every("--format", choices=site.FORMATS, help="default: docker")
    every(
        "--host",
        metavar="NAME_OR_URL",
        help="a Docker or kubectl context, a podman connection, or ssh://HOST",
    )
    every("--namespace", metavar="NAME", help="in Kubernetes")


def add(parser: argparse.ArgumentParser, only: Chosen = None) -> None:
    add_place(parser, only)
    every = _group(parser, "other site settings", only)
    every(
        "--model-volume",
        type=_model_volume,
        metavar="VOLUME",
        help="the weights: a folder if it has a slash, else a volume or a claim "
        "(default: /srv/models/{model}/{revision})",
    )
    every(
        "--cache-volume",
        type=_cache_volume,
        metavar="VOLUME",
        help="compiled kernels; user 1000 must be able to write it",
    )
    every("--gpus", type=int, metavar="N", help="default: as many as the release's flags take")
    every(
        "--gpu-ids",
        type=lambda text: [each.strip() for each in text.split(",")],
        action="extend",
        metavar="ID,ID",
        help="which GPUs, by index or UUID (default: the first ones)",
    )
    every("--port", type=int, help="default: the server's own, which is 8000 unless --port is pinned")
    every(
        "--bind",
        type=ipaddress.ip_address,
        metavar="ADDRESS",
        help="the host's address to listen on (default: 127.0.0.1)",
    )
    every(
        "--no-api-key",
        action="store_true",
        default=None,
        help="allow a server with no key on an address that others can reach",
    )
    every(
        "--no-proxy",
        action="store_true",
        default=None,
        help="give the server the address itself, so that requests fail while none is up",
    )
    every(
        "--secret-env",
        action="append",
        metavar="NAME",
        help="pass this variable from your shell, or from the channel's Kubernetes Secret; repeatable",
    )
    every("--load-timeout", type=int, metavar="SECONDS", help="how long a start may take (default: 3600)")
    every(
        "--extra-args",
        type=_words,
        action="extend",
        metavar="TEXT",
        help="more for docker or podman, as in --extra-args='--cpus 32'",
    )
    every(
        "--selinux",
        choices=("disable", "keep"),
        help="podman's label separation for this container (default: disable)",
    )
    every(
        "--patch",
        action=_options.Once,
        type=Path,
        metavar="JSON_FILE",
        help="anything else for Compose or Kubernetes; see docs/operate/deploying.md",
    )
    cluster = _group(parser, "site settings for Kubernetes", only)
    cluster("--pull-secret", metavar="NAME", help="the Secret for the registry")
    cluster("--runtime-class", metavar="NAME", help="such as nvidia")
    cluster("--priority-class", metavar="NAME", help="keeps other pods from taking the GPUs during a switch")
    cluster(
        "--replicas", type=int, metavar="N", help="servers, which are replaced one at a time (default: 1)"
    )
    cluster("--node-selector", action="append", metavar="LABEL=VALUE", help="repeatable")
    cluster("--cpu", metavar="CORES", help="a request, such as 32")
    cluster("--memory", metavar="SIZE", help="a request, such as 256Gi")
    cluster("--any-user", action=argparse.BooleanOptionalAction, help="name no user id, as OpenShift demands")


def given(args: argparse.Namespace) -> Json:
    settings = {key: value for key in site.KEYS if (value := getattr(args, key, None)) is not None}
    if "bind" in settings:
        settings["bind"] = str(args.bind)
    if "patch" in settings:
        from kiln.deploy.render import patch  # a plain status need not load the renderers

        settings["patch"] = patch.read(args.patch)
    if "node_selector" in settings:
        pairs = [pair.partition("=") for text in args.node_selector for pair in text.split(",")]
        if not all(label and equals for label, equals, _ in pairs):
            raise UsageError("--node-selector takes LABEL=VALUE")
        settings["node_selector"] = {label: value for label, _, value in pairs}
    return site.check(settings)


def refuse_unused(args: argparse.Namespace, needed: str, *others: str) -> None:
    for key in (*site.KEYS, *others):
        if getattr(args, key) is not None and (key in site.KEYS or getattr(args, key)):
            raise UsageError(f"{site.flag(key)} applies only with {needed}")
