"""Triton's tiles for GLM-5.2's BF16 experts. `benchmarks/bf16_experts.py --tune` finds them."""

from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import current_platform

KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
# By the number of experts and their width on one rank, then by tokens. vLLM takes the nearest count.
TILES: dict[tuple[int, int], dict[int, tuple[int, ...]]] = {
    (168, 512): {
        1: (16, 32, 128, 1, 4, 5),
        4: (16, 32, 128, 1, 4, 3),
        10: (16, 64, 128, 1, 4, 3),
        20: (16, 64, 128, 1, 4, 3),
        40: (16, 128, 128, 1, 4, 3),
        64: (16, 64, 128, 1, 4, 3),
        128: (16, 64, 128, 1, 4, 3),
        256: (16, 64, 128, 1, 4, 3),
        512: (32, 128, 64, 8, 4, 4),
        1024: (64, 128, 64, 8, 4, 4),
        2048: (128, 256, 64, 8, 8, 4),
        4096: (128, 256, 64, 8, 8, 4),
        8192: (128, 256, 64, 8, 8, 4),
    },
    (256, 512): {
        1: (16, 32, 128, 1, 4, 5),
        4: (16, 32, 128, 1, 4, 3),
        10: (16, 32, 128, 1, 4, 3),
        20: (16, 64, 128, 1, 4, 3),
        40: (16, 128, 128, 1, 4, 3),
        64: (16, 32, 128, 1, 4, 3),
        128: (16, 128, 128, 1, 4, 3),
        256: (16, 128, 128, 1, 4, 3),
        512: (32, 128, 64, 1, 4, 4),
        1024: (64, 128, 64, 1, 4, 4),
        2048: (128, 256, 64, 8, 8, 4),
        4096: (128, 256, 64, 8, 8, 4),
        8192: (128, 256, 64, 8, 8, 4),
    },
    (168, 256): {
        1: (16, 32, 128, 1, 4, 5),
        4: (16, 64, 64, 1, 4, 5),
        10: (16, 64, 64, 1, 4, 3),
        20: (16, 64, 128, 1, 4, 3),
        40: (16, 32, 128, 1, 4, 3),
        64: (16, 64, 128, 1, 4, 3),
        128: (16, 64, 128, 1, 4, 3),
        256: (16, 128, 64, 1, 4, 3),
        512: (32, 128, 64, 8, 4, 4),
        1024: (64, 128, 64, 8, 4, 4),
        2048: (128, 256, 64, 8, 8, 4),
        4096: (128, 256, 64, 8, 8, 4),
        8192: (128, 256, 64, 8, 8, 4),
    },
    (256, 256): {
        1: (16, 32, 128, 1, 4, 5),
        4: (16, 64, 64, 1, 4, 5),
        10: (16, 64, 64, 1, 4, 3),
        20: (16, 64, 128, 1, 4, 3),
        40: (16, 128, 128, 1, 4, 3),
        64: (16, 64, 128, 1, 4, 3),
        128: (16, 64, 128, 1, 4, 3),
        256: (16, 64, 128, 1, 4, 3),
        512: (32, 128, 64, 1, 4, 4),
        1024: (64, 128, 64, 8, 4, 4),
        2048: (128, 256, 64, 8, 8, 4),
        4096: (128, 256, 64, 8, 8, 4),
        8192: (128, 256, 64, 8, 8, 4),
    },
}


def as_config(tile: tuple[int, ...]) -> dict[str, int]:
    return {**dict(zip(KEYS, tile, strict=True)), "SPLIT_K": 1}


def tuned_tiles(experts: int, width: int) -> dict[int, dict[str, int]] | None:
    if (experts, width) not in TILES or not current_platform.is_device_capability(90):
        return None
    logger.info_once("Using kiln's Triton tiles for %d BF16 experts of width %d", experts, width)
    return {tokens: as_config(tile) for tokens, tile in TILES[experts, width].items()}
