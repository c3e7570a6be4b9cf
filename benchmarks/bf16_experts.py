"""In the image, time the BF16 MTP experts on Triton, with vLLM's default tiles and with kiln's.

The floor is the larger of two times: reading the chosen experts at the speed of a copy, and their
arithmetic at the speed of a large cuBLAS product.
"""

import argparse
import multiprocessing

import torch
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts, get_default_config

from kiln_kernels._timing import capture, memory_bandwidth, relative_error, time_graphs
from kiln_vllm.features.expert_tiles.tiles import TILES, as_config

HIDDEN, TOP_K = 6144, 8
SHAPES = [(168, 512), (256, 512), (168, 256), (256, 256)]
# A request is one token in the draft's later passes, and four in its first.
DECODE, PREFILL = (1, 4, 10, 20, 40, 64, 128, 256), (512, 1024, 2048, 4096, 8192)
SMALL = [
    (rows, columns, depth, 1, 4, stages)
    for rows, stages in ((16, 3), (16, 5), (32, 4))
    for columns, depth in ((32, 128), (32, 256), (64, 64), (64, 128), (64, 256), (128, 64), (128, 128))
]
LARGE = [
    (rows, columns, 64, group, warps, 4)
    for rows, columns, warps in ((32, 128, 4), (64, 128, 4), (64, 256, 8), (128, 128, 8), (128, 256, 8))
    for group in (1, 8)
]


def candidates(tokens):
    return SMALL if tokens in DECODE else LARGE


def layer(experts, width, distinct=True):
    shapes = ((2 * width, HIDDEN), (HIDDEN, width))
    count = experts if distinct else 1
    drawn = [torch.randn(count, *shape, dtype=torch.bfloat16).mul_(shape[1] ** -0.5) for shape in shapes]
    return [weight.expand(experts, -1, -1) for weight in drawn]


def batch(experts, tokens):
    shares, chosen = torch.rand(tokens, experts).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), shares, chosen.int()


def run(config, weights, batches):
    with override_config(config):
        return [fused_experts(x, *weights, shares, chosen) for x, shares, chosen in batches][-1]


def compile_tile(tile):
    """Fills Triton's cache on disk, which is most of the time that tuning takes."""
    torch.set_default_device("cuda")
    for experts, width in SHAPES:
        weights = layer(experts, width, distinct=False)
        for tokens in DECODE + PREFILL[:1]:
            if tile in candidates(tokens):
                run(as_config(tile), weights, [batch(experts, tokens)])


def measure(configs, weights, tokens):
    """Microseconds for each config, and the mean number of experts that a call reads."""
    batches = [batch(len(weights[0]), tokens) for _ in range(4 if tokens < 40 else 1)]
    first = run(next(iter(configs.values())), weights, batches).double()
    for name, config in configs.items():
        if not relative_error(run(config, weights, batches), first) < 0.01:
            raise SystemExit(f"error: {name} gives another result at {tokens} tokens")
    graphs = {
        name: capture(lambda each=config: run(each, weights, batches)) for name, config in configs.items()
    }
    times = {name: time / len(batches) for name, time in time_graphs(graphs, rounds=5).items()}
    del graphs
    torch.cuda.empty_cache()
    return times, sum(len(chosen.unique()) for _, _, chosen in batches) / len(batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true", help="try every candidate, and print a new TILES")
    parser.add_argument(
        "--compile", type=int, metavar="JOBS", help="only compile the candidates, in parallel"
    )
    args = parser.parse_args()
    if args.compile:
        with multiprocessing.get_context("fork").Pool(args.compile) as pool:
            pool.map(compile_tile, SMALL + LARGE, chunksize=1)
        return
    if not torch.cuda.is_available():
        raise SystemExit("error: no CUDA GPU is visible; a container needs `--gpus all`")

    torch.set_default_device("cuda")
    bandwidth, square = memory_bandwidth(), torch.randn(8192, 8192, dtype=torch.bfloat16)
    rate = 2 * 8192**3 / time_graphs({0: capture(lambda: square @ square)})[0]
    print(
        f"{torch.cuda.get_device_name()}\nexperts width tokens  default us  kiln us  speed  floor us",
        flush=True,
    )
    chosen = {}
    for experts, width in SHAPES:
        weights = layer(experts, width)
        for tokens in DECODE + PREFILL:
            default = get_default_config(tokens, experts, width, HIDDEN, TOP_K, None)
            if args.tune:
                times, _ = measure({tile: as_config(tile) for tile in candidates(tokens)}, weights, tokens)
                tile = min(times, key=times.get)
            else:
                tile = TILES[experts, width][tokens]
            chosen.setdefault((experts, width), {})[tokens] = tile
            # Measured afresh, since the least of many timings is biased low.
            times, read = measure({"default": default, "kiln": as_config(tile)}, weights, tokens)
            size = 3 * HIDDEN * width
            floor = max(2 * size * read / bandwidth, 2 * size * tokens * TOP_K / rate)
            row = f"{experts:7} {width:5} {tokens:6} {times['default']:11.1f} {times['kiln']:8.1f}"
            print(f"{row} {times['default'] / times['kiln']:5.2f}x {floor:9.1f}  {tile}", flush=True)
    if args.tune:
        print(f"TILES = {chosen}")


if __name__ == "__main__":
    main()
