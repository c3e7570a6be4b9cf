"""Random matrices in each stored form, and their plain float32 meaning.

A matrix is a dictionary of tensors, under the names that follow its module's in a checkpoint.
"""

from collections.abc import Mapping

import torch

NVFP4_BLOCK, FP8_BLOCK = 16, 128
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_CODE_RMS = 2.93  # of _MAGNITUDES
_SCALE_RMS = 279  # of a uniform draw from 64 to 448, the largest FP8 value
_FP8_RMS = 50


def random_matrix(storage: str, rows: int, columns: int, gain: float = 1.0) -> dict[str, torch.Tensor]:
    """It scales a random vector's RMS by about `gain`. No two matrices or blocks are scaled alike."""
    spread = gain / columns**0.5
    if storage == "bf16":
        return {"weight": (torch.randn(rows, columns) * spread).bfloat16()}
    if storage == "nvfp4":
        scales = torch.empty(rows, columns // NVFP4_BLOCK).uniform_(64, 448)
        return {
            "weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
            "weight_scale": scales.to(torch.float8_e4m3fn),
            "weight_scale_2": _near(spread / (_CODE_RMS * _SCALE_RMS)),
            "input_scale": torch.full((), 0.01),
        }
    weight = (torch.randn(rows, columns) * _FP8_RMS).to(torch.float8_e4m3fn)
    if storage == "fp8":
        scale = _near(spread / _FP8_RMS)
        return {"weight": weight, "weight_scale": scale, "input_scale": torch.full((), 32 / 448)}
    blocks = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
    return {"weight": weight, "weight_scale_inv": _near(spread / _FP8_RMS, blocks)}


def _near(value: float, shape: tuple[int, ...] = ()) -> torch.Tensor:
    return torch.empty(shape).uniform_(0.75 * value, 1.25 * value)


def dequantize(matrix: Mapping[str, torch.Tensor]) -> torch.Tensor:
    weight = matrix["weight"]
    if "weight_scale_2" in matrix:
        codes = torch.stack([weight & 15, weight >> 4], dim=-1).flatten(1)
        values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=weight.device)
        scales = matrix["weight_scale"].float().repeat_interleave(NVFP4_BLOCK, dim=1)
        return values[codes.int()] * scales * matrix["weight_scale_2"]
    if "weight_scale_inv" in matrix:
        scales = matrix["weight_scale_inv"].repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        return weight.float() * scales[: weight.shape[0], : weight.shape[1]]
    return weight.float() * matrix.get("weight_scale", 1.0)
