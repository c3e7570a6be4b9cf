"""Serve a model, send it requests of every kind, and add the kernels that it compiled or loaded to a list.

Start it with the server's GPUs, mounts and flags. Run it again with the same LIST for each other model or
number of ranks. The list is for an overlay's `precompile.lists`.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import flags
from kiln.formats.server_log import PRECOMPILING_PATCH
from kiln.system import files
from kiln_vllm import facts
from kiln_vllm.entrypoint import serve
from kiln_vllm.environment import CACHE
from kiln_vllm.jit import archive, kernel_list, traffic
from kiln_vllm.selftest import server

PACKAGES = ("nvidia-cutlass-dsl", "triton", "vllm")
_SECONDS = 3600


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kiln-list-kernels", description=__doc__)
    parser.add_argument("list", type=Path, metavar="LIST", help="a JSON file, which is made if it is missing")
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("flags", nargs=argparse.REMAINDER, metavar="FLAG", help="for the server")
    return parser


def _in_use(image: facts.Facts, model: Path, words: Sequence[str]) -> list[kernel_list.Variant]:
    with tempfile.TemporaryDirectory(prefix="kiln-list-kernels-", dir=CACHE) as folder:
        journal, log = Path(folder, "journal"), Path(CACHE, "kiln-list-kernels.log")
        journal.touch()
        # DeepGEMM tells only of what its cache lacks.
        env = {archive.JOURNAL: str(journal), "DG_JIT_CACHE_DIR": f"{folder}/deepgemm"}
        try:
            with server.serve(model, log, words, env, _SECONDS) as running:
                traffic.send(running, flags.effective(image.args, words))
        except KilnError as error:
            raise KilnError(f"{error}\nThe server's log is {log}.") from error
        noted = [json.loads(line) for line in sorted(set(journal.read_bytes().splitlines()))]
    for name in (each for each in noted if isinstance(each, str)):
        print(f"kiln-list-kernels: {name} cannot be listed, and will compile at start-up", file=sys.stderr)
    return [kernel_list.Variant(*each) for each in noted if isinstance(each, list)]


def add(path: Path, model: Path, words: Sequence[str]) -> str:
    image = facts.read()
    if PRECOMPILING_PATCH not in image.patches:
        raise KilnError(
            f"without {PRECOMPILING_PATCH}.patch, the arm {image.arm} cannot tell what it compiles"
        )
    os.environ.update(serve.environment(image, os.environ))
    versions = {name: metadata.version(name) for name in PACKAGES}
    made_with, before = kernel_list.parse(path.read_bytes(), str(path)) if path.exists() else (versions, [])
    if made_with != versions:
        raise KilnError(f"{path} was made with {made_with}, and this image has {versions}; start a new list")
    if not os.access(path.parent, os.W_OK):
        raise KilnError(f"user {os.getuid()} cannot write in {path.parent}; mount a folder for the list")
    used = {each.text: each for each in _in_use(image, model, words)}
    files.write(path, kernel_list.write(versions, kernel_list.with_every_mix([*before, *used.values()])))
    return (
        f"{len(used)} variants were in use, and {len(used.keys() - {each.text for each in before})} are new"
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(add(args.list, args.model, args.flags))
    except (KilnError, OSError) as error:
        print(f"kiln-list-kernels: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("kiln-list-kernels: interrupted; the list is as it was", file=sys.stderr)
        return 1
    return 0
