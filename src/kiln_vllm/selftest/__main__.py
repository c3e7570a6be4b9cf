"""Prove that this image serves on this machine, with no weights, checkout or network.

It writes a small GLM of random weights, serves it with the image's profile, and checks the libraries, the
backends and the answers. With --model it does so on the first layers of your own checkpoint.
Start it with the server's GPUs, mounts and user, while the server is stopped.
The exit status is 1 if a check fails.
"""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm import facts
from kiln_vllm.doctor import report
from kiln_vllm.entrypoint import serve
from kiln_vllm.environment import CACHE
from kiln_vllm.selftest import steps
from kiln_vllm.small_glm.design import SHAPES


def _seconds(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kiln-selftest",
        description=__doc__,
        epilog="Flags after -- go to the server.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--shape", choices=SHAPES, help="the kind of checkpoint to imitate (default: the target's)")
    choose("--model", metavar="FOLDER", help="serve the first layers of this checkpoint, which is only read")
    add(
        "-tp",
        "--tensor-parallel-size",
        type=int,
        choices=(1, 2, 4, 8),
        help="ranks; with fewer GPUs they share one (default: the profile's, or as many as there are GPUs)",
    )
    add("--scratch", type=Path, default=Path(CACHE), metavar="FOLDER", help="for the model (default: /cache)")
    add(
        "--log",
        type=Path,
        metavar="FILE",
        help="the server's log (default: kiln-selftest.log in the scratch)",
    )
    add(
        "--timeout", type=_seconds, default=540, metavar="SECONDS", help="fail after this long (default: 540)"
    )
    add("--json", action="store_true", help="print the findings as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    args, began = _parser().parse_args(words[:cut]), time.monotonic()
    # So that `docker stop` too ends the server and removes the model.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        image = facts.read()
        os.environ.update(serve.environment(image, os.environ))
        request = steps.Request(
            args.shape or ("fp8" if "FP8" in image.target.model else "nvfp4"),
            args.model,
            args.tensor_parallel_size,
            args.scratch,
            args.log or args.scratch / "kiln-selftest.log",
            args.timeout,
            words[cut + 1 :],
        )
        passed = report.show(image.arm, steps.findings(image, request), args.json)
    except KilnError as error:
        print(f"kiln-selftest: {error}", file=sys.stderr)
        return error.status
    except OSError as error:
        print(f"kiln-selftest: {error.filename}: {error.strerror}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("kiln-selftest: interrupted, with no verdict", file=sys.stderr)
        return 1
    if not args.json:
        print(f"{'PASSED' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
