"""Random matrices in each stored form, and their plain float32 meaning.

A matrix is a dictionary of tensors, under the names that follow its module's in a checkpoint.
"""

from collections.abc import Mapping

import torch

NVFP4_BLOCK, FP8_BLOCK = 16, 128
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_CODE_RMS = 2.93  # of _MAGNITUDES
_LARGEST_FP8 = 448
_USUAL_SCALE, _SCALE_RMS = 14, 23  # of an NVFP4 block


def random_matrix(storage: str, rows: int, columns: int, gain: float = 1.0) -> dict[str, torch.Tensor]:
    """It scales a random vector's RMS by about `gain`. No two matrices or blocks are scaled alike."""
    if storage != "nvfp4":
        return store(storage, noise(rows, columns, gain))
    # A few blocks are thirty times the usual size, and a few so small that FP8 holds them as subnormals.
    chance = torch.rand(rows, columns // NVFP4_BLOCK)
    scales = _USUAL_SCALE * (0.4 * torch.randn_like(chance)).exp() / chance**0.25
    scales = torch.where(chance > 0.999, scales / 2000, scales).clamp(max=_LARGEST_FP8)
    overall = gain / (columns**0.5 * _CODE_RMS * _SCALE_RMS)
    return {
        "weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": scales.to(torch.float8_e4m3fn),
        "weight_scale_2": torch.empty(()).uniform_(0.75 * overall, 1.25 * overall),
        "input_scale": torch.full((), 0.01),
    }


def noise(rows: int, columns: int, gain: float = 1.0) -> torch.Tensor:
    """Some columns weigh several times as much as others."""
    sizes = (0.3 * torch.randn(columns)).exp()
    return torch.randn(rows, columns) * (gain * sizes / sizes.norm())


def store(storage: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
    """As bf16, as fp8 with one scale, or as fp8-block."""
    if storage == "bf16":
        return {"weight": values.bfloat16()}
    if storage == "fp8":
        scale = values.abs().max() / _LARGEST_FP8
        weight = (values / scale).to(torch.float8_e4m3fn)
        return {"weight": weight, "weight_scale": scale, "input_scale": torch.full((), 128 / _LARGEST_FP8)}
    scales = torch.nn.functional.max_pool2d(values.abs()[None], FP8_BLOCK, ceil_mode=True)[0] / _LARGEST_FP8
    weight = (values / _for_each_weight(scales, values)).to(torch.float8_e4m3fn)
    return {"weight": weight, "weight_scale_inv": scales}


def _for_each_weight(scales: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
    return spread[: weight.shape[0], : weight.shape[1]]


def dequantize(matrix: Mapping[str, torch.Tensor]) -> torch.Tensor:
    weight = matrix["weight"]
    if "weight_scale_2" in matrix:
        codes = torch.stack([weight & 15, weight >> 4], dim=-1).flatten(1)
        values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=weight.device)
        scales = matrix["weight_scale"].float().repeat_interleave(NVFP4_BLOCK, dim=1)
        return values[codes.int()] * scales * matrix["weight_scale_2"]
    if "weight_scale_inv" in matrix:
        return weight.float() * _for_each_weight(matrix["weight_scale_inv"], weight)
    return weight.float() * matrix.get("weight_scale", 1.0)
