"""Build the whole test fork, then time a one-kernel edit and a Python edit, and build the edited steps again.

    ./kiln build control && python3 benchmarks/fork.py [--out-link PATH]

The image at PATH is the one that tests/gpu/test_fork.py runs in. CPU seconds count the builders only
without a Nix daemon.
"""

import argparse
import json
import os
import resource
import secrets
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

from kiln.build.setup import venv  # noqa: E402

# The rest of kiln needs its pinned Python packages.
PYTHON = venv.python("cli")
if Path(sys.prefix) != PYTHON.parents[1]:
    os.execv(PYTHON, [PYTHON, *sys.argv])

from kiln.build import flake, rebuild  # noqa: E402
from kiln.build.setup import nix  # noqa: E402
from tests.host.build.checkout import Checkout  # noqa: E402
from tests.support.fork import Fork  # noqa: E402


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def two_commands(checkout, fork, link):
    """What importing and building cost, and the derivations behind the image."""
    start, cpu = time.perf_counter(), cpu_seconds()
    for words in (
        ["patch", "import", "fork", "--replace", "--git", fork.root, "upstream..HEAD"],
        ["build", "fork", "--out-link", link],
    ):
        if (done := checkout.kiln(*words)).returncode:
            sys.exit(done.stderr)
    cost = {"seconds": round(time.perf_counter() - start, 1), "cpu_seconds": round(cpu_seconds() - cpu, 1)}
    image = nix.run("nix-store", "--query", "--deriver", link.resolve()).strip()
    return cost, rebuild.steps(image, checkout.root / "nix/locks")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out-link", type=Path, metavar="PATH", help="keep the whole fork's image")
    args = parser.parse_args()
    with flake.opened() as source, tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        checkout, fork = Checkout(source, scratch / "kiln"), Fork.of(source, scratch / "fork")
        fork.change_everything()
        result = {"cores": os.cpu_count()}
        _, before = two_commands(checkout, fork, (args.out_link or scratch / "whole").absolute())
        unseen = secrets.token_hex()  # so that no earlier run has built these edits
        edits = {
            "kernel_edit": (
                "csrc/dsv3_fused_a_gemm.cu",
                "SHAPE(7168, 1024)",
                f"SHAPE(7168, 512)  // {unseen}",
            ),
            "python_edit": ("vllm/_custom_ops.py", "(values, offset):", f"(values, offset):  # {unseen}"),
        }
        for edit, change in edits.items():
            fork.edit(*change)
            fork.commit(edit)
            cost, steps = two_commands(checkout, fork, scratch / edit)
            new = [step for step in steps if step not in before]
            rebuild.all_again(new)
            result[edit], before = cost | {"built_twice_the_same": list(map(rebuild.name, new))}, steps
    print(json.dumps(result | {"load_average": round(os.getloadavg()[1], 1)}, indent=2))


if __name__ == "__main__":
    main()
