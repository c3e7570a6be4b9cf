"""Time each way of loading a GLM's weights, and compare every parameter with that of vLLM's default loader.

Run it in the image, with the checkout on PYTHONPATH. All ranks share the first GPU. It exits 1 if
kiln's reader gives other bytes.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from tests.gpu.support.loaders import LOADERS, differing, load_each


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--others", nargs="*", choices=list(LOADERS)[2:], default=list(LOADERS)[2:])
    parser.add_argument("--out", type=Path, help="a new folder for the logs and checksums")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for all of them")
    args = parser.parse_args()
    out, names = args.out or Path(tempfile.mkdtemp()), ["default", "kiln", *args.others]
    for path in args.model.glob("*.safetensors"):  # so that the first finds them in memory too
        with path.open("rb", buffering=0) as file:
            block = bytearray(1 << 24)
            while file.readinto(block):
                pass
    results = load_each(names, args.model, out, args.ranks, args.timeout)
    for name, ranks in results.items():
        if not ranks:
            print(f"{name}: did not load; see {out / name / 'server.log'}")
            continue
        log = (out / name / "server.log").read_text(errors="replace")
        row = {
            "reading_s": list(map(float, re.findall(r"Loading weights took ([\d.]+)", log))),
            "in_all_s": round(max(rank["seconds"] for rank in ranks), 2),
            "gpu_mib": ranks[0]["gpu_bytes"] >> 20,
            "torch_mib": ranks[0]["torch_bytes"] >> 20,
            "parameters": sum(len(rank["parameters"]) for rank in ranks),
            "differing": differing(ranks, results["default"])[:5] if results["default"] else None,
        }
        print(f"{name}: {json.dumps(row)}")
    ours, theirs = results["kiln"], results["default"]
    return 0 if ours and theirs and not differing(ours, theirs) else 1


if __name__ == "__main__":
    sys.exit(main())
