"""What `run` and `shell` share: their options, and the way from an edit to an image in the runtime."""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from kiln.build import own_flake
from kiln.cli import _building, _site
from kiln.deploy import local
from kiln.errors import UsageError
from kiln.release.ledger.site import Site
from kiln.release.oci.image import Image
from kiln.release.oci.layout import Layout
from kiln.system import files

_SETTINGS = {
    "--format": "docker or podman (default: Docker if it answers, else podman)",
    "--model-volume": "the weights, at /model: a folder if it has a slash, else a volume",
    "--cache-volume": "compiled kernels (default: the volume kiln-run-cache)",
    "--gpu-ids": None,
    "--secret-env": "pass this variable from your shell; repeatable",
    "--extra-args": None,
    "--selinux": None,
}


def add(parser: argparse.ArgumentParser, settings: Mapping[str, str | None]) -> None:
    """`settings` are the command's further site flags, each with its help if that differs."""
    _building.add_choice(parser)
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME=VALUE", help="a variable for it; repeatable"
    )
    _site.add(parser, only={**_SETTINGS, **settings})
    parser.set_defaults(rest=[])


def site(args: argparse.Namespace) -> Site:
    given = _site.given(args)
    if given.get("format") not in (None, "docker", "podman"):
        raise UsageError(f"--format takes docker or podman here; `kiln deploy` runs under {given['format']}")
    if (weights := given.get("model_volume", "")).startswith("/") and not Path(weights).is_dir():
        raise UsageError(f"--model-volume: there is no folder {weights}")
    return Site().with_flags(given | {"format": given.get("format") or local.find_runtime()})


@contextmanager
def built(args: argparse.Namespace) -> Iterator[tuple[Path, Image]]:
    """Nix's garbage collector spares the layout while the block runs."""
    with files.scratch() as scratch:
        with own_flake.opened(args.flake) as source:
            (layout,) = source.realise([source.derivation(args.arm, target=args.target)], scratch / "result")
        _building.warn_of_compiling(layout)
        store = Layout(layout)
        yield layout, Image(store, store.digest)
