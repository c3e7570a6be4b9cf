"""Write the benchmarks' GLM of 20 layers at one rank's shapes, and print the flags to serve it with."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.small_glm.design import SHAPES

# vLLM spends about 4 ms of host time on a step. With fewer layers, that would hide the GPU's time.
LAYERS = 20
# A fixed KV cache lets several servers share a GPU, and makes their memory use comparable.
SERVE_ARGS = [
    "--tensor-parallel-size=1",
    "--max-model-len=8192",
    "--max-num-seqs=16",
    "--kv-cache-memory-bytes=1500000000",
    "--gpu-memory-utilization=0.1",
]
FULL_DEPTH = {"layers": 78, "dense_layers": 3}
# Beside 82 GB of weights, this cache holds ten prompts of 64k that share their first quarter.
FULL_DEPTH_ARGS = [
    "--tensor-parallel-size=1",
    "--max-model-len=73728",
    "--max-num-seqs=16",
    "--kv-cache-memory-bytes=52000000000",
    "--gpu-memory-utilization=0.9",
]


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.support.small_glm", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--shape", choices=SHAPES, default="nvfp4")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--layers", type=int, default=LAYERS)
    depth.add_argument("--full-depth", action="store_true", help="all 78 layers, of which 3 dense: 82 GB")
    args = parser.parse_args()
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        parser.error(f"{args.folder} is not an empty folder, and another model's files could be overwritten")
    if args.layers < 2:
        parser.error("--layers must be 2 or more, since the first is dense")

    from kiln_vllm.small_glm.checkpoint import write_checkpoint  # torch is slow, and --help needs none

    sizes = FULL_DEPTH if args.full_depth else {"layers": args.layers}
    try:
        write_checkpoint(replace(SHAPES[args.shape].cut(1, of=4), whole_words=True, **sizes), args.folder)
    except KilnError as error:
        parser.exit(1, f"{error}\n")
    config = json.loads((path := args.folder / "config.json").read_bytes())
    del config["num_experts"]  # the count before pruning, which upstream would obey
    path.write_text(json.dumps(config, indent=2))
    print(*(FULL_DEPTH_ARGS if args.full_depth else SERVE_ARGS))


if __name__ == "__main__":
    main()
