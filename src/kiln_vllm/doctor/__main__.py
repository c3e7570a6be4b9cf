"""Check that this container can serve, before the weights load, and say how to mend what cannot.

Start it with the server's GPUs, mounts, user and arguments. The exit status is 1 if a check fails.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

from kiln.errors import KilnError, UsageError
from kiln.formats import flags, schema
from kiln.formats.flag_names import NAMES
from kiln.formats.flags import Flags
from kiln.formats.record import Marlin
from kiln.formats.schema import Json
from kiln.system.text import printable_lines
from kiln_vllm import facts
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.doctor import features, hardware, libraries, marlin, model, report, storage, toolchain
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.entrypoint import arguments, compat, host_cache, serve

_OWN_RECORD = facts.FOLDER / "gpu-code.json"
# For a target that names no one GPU, on a machine that has none.
_H200_BYTES = 143771 << 20


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of GPUs")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kiln-doctor",
        usage="%(prog)s [MODEL] [--record FILE] [--json] [the server's flags]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-tp",
        "--tensor-parallel-size",
        type=_count,
        metavar="N",
        help="GPUs to expect (default: the profile's)",
    )
    parser.add_argument(
        "--record",
        type=Path,
        default=_OWN_RECORD,
        metavar="FILE",
        help="compare with this record.json, not the image's own copy",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    return parser


def _marlin_of(record: Json, path: Path) -> Marlin:
    if schema.problem(record.get("marlin"), Marlin):
        raise KilnError(f"{path} does not describe Marlin's libraries; give the record.json of a build")
    return cast(Marlin, record["marlin"])


def _request(image: facts.Facts, args: argparse.Namespace, words: list[str]) -> Flags:
    """What the server would be asked for. Its flags are not checked by vLLM here, so a slip is refused."""
    known = NAMES | flags.parse(image.args).values.keys()
    if unknown := [name for name in flags.parse(words).values if name not in known]:
        guess = schema.suggestion(unknown[0], {*known, "json", "record"}).replace("mean ", "mean --")
        raise UsageError(f"--{unknown[0]} is no flag of kiln-doctor or `vllm serve`. {guess}".strip())
    size = args.tensor_parallel_size
    return arguments.resolve(image.args, [*words, *(["-tp", str(size)] if size else [])])


def _findings(
    image: facts.Facts, asked: Flags, environ: Mapping[str, str], record: Path
) -> Iterator[tuple[str, Finding]]:
    own = facts.read_json(_OWN_RECORD)
    given = facts.read_json(record)
    recorded = _marlin_of(given, record)
    # Without that, vLLM falls back to NCCL over PCIe, which is only slower.
    needs_nvlink = environ.get("VLLM_FLASHINFER_ALLREDUCE_BACKEND", "auto") != "auto"
    yield from hardware.check(own["gpu_code"]["oldest_driver"], asked.gpus, image.target, needs_nvlink)
    yield "shared-memory", storage.check_shared_memory()
    yield "caches", storage.check_caches(image.image_id, environ)
    yield "toolchain", toolchain.check(environ, image.target.capability)
    yield "marlin", marlin.check(recorded, _marlin_of(own, _OWN_RECORD))
    if finding := libraries.check_precompiled(given, own):
        yield "precompiled", finding
    if any(feature["reports"] for feature in image.features):
        yield "features", features.check(image, environ)
    if asked.model:
        gpu_bytes = hardware.memory() or image.target.memory or _H200_BYTES
        yield "model", model.check(asked.model, Serving(asked, image.marlin_types), environ, gpu_bytes)
        if host_cache.is_asked_for(image, environ):
            yield "host-cache", storage.check_host_cache(asked, environ)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args, server_words = _parser().parse_known_args(argv)
    try:
        image = facts.read()
        asked, environ = _request(image, args, server_words), serve.environment(image, os.environ)
        if compat.is_in_use(environ) and environ["LD_LIBRARY_PATH"] != os.environ.get("LD_LIBRARY_PATH"):
            # Started by `docker exec`, not the entry point. The loader reads that variable only once.
            os.execve(sys.executable, [sys.executable, "-m", "kiln_vllm.doctor", *argv], environ)
        passed = report.show(image.arm, _findings(image, asked, environ, args.record), args.json)
    except KilnError as error:
        print(f"kiln-doctor: {printable_lines(error)}", file=sys.stderr)
        return error.status
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
