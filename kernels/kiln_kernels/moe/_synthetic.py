"""Random NVFP4 experts as a checkpoint holds them, random routes, and what they give in float64."""

from typing import NamedTuple

import torch

from kiln_kernels import _expert_load

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
ROUTINGS = ("real", "uniform", "skewed")


class Quantized(NamedTuple):
    codes: torch.Tensor  # uint8 [experts, outputs, inputs / 2], the even input in the low four bits
    scales: torch.Tensor  # float8_e4m3fn [experts, outputs, inputs / 16]
    global_scales: torch.Tensor  # float32 [experts]

    def matrix(self, expert: int) -> torch.Tensor:
        codes = self.codes[expert].int()
        values = torch.tensor(
            [*_E2M1, *(-value for value in _E2M1)], dtype=torch.float64, device=codes.device
        )
        blocks = values[torch.stack([codes & 15, codes >> 4], dim=-1)].view(len(codes), -1, 16)
        return (blocks * self.scales[expert].double()[..., None]).flatten(1) * self.global_scales[expert]


class Experts(NamedTuple):
    gate_up: Quantized
    down: Quantized

    def reference(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        result = torch.zeros_like(x, dtype=torch.float64)
        for expert in set(topk_ids.flatten().tolist()) & set(range(len(self.down.codes))):
            tokens, slots = torch.where(topk_ids == expert)
            gate, up = (x[tokens].double() @ self.gate_up.matrix(expert).T).chunk(2, dim=1)
            outputs = (torch.nn.functional.silu(gate) * up) @ self.down.matrix(expert).T
            result.index_add_(0, tokens, outputs * topk_weights[tokens, slots, None])
        return result

    def weights_each(self) -> int:
        return sum(2 * part.codes[0].numel() for part in self)

    def bytes_each(self) -> int:
        return sum(part.codes[0].nbytes + part.scales[0].nbytes for part in self)


def random_experts(count: int, hidden: int, width: int, device: str = "cuda") -> Experts:
    """Block scales fill the top of FP8's range, as ModelOpt's do, and outputs are about the inputs' size."""

    def projection(outputs: int, inputs: int) -> Quantized:
        codes = torch.randint(256, (count, outputs, inputs // 2), dtype=torch.uint8, device=device)
        scales = torch.empty(count, outputs, inputs // 16, device=device).uniform_(32, 448)
        global_scales = torch.empty(count, device=device).uniform_(0.5, 1.5) / (800 * inputs**0.5)
        return Quantized(codes, scales.to(torch.float8_e4m3fn), global_scales)

    return Experts(projection(2 * width, hidden), projection(hidden, width))


def random_routes(
    tokens: int, count: int, top_k: int, routing: str, device: str = "cuda"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and weights. Real routing has GLM-5.2's load. Skewed draws the nth expert by rank 1/n as often."""
    ranks = torch.randperm(count, device=device)
    if routing == "real":
        popularity = torch.tensor(_expert_load.shares(count), device=device)[ranks]
    else:
        popularity = {"uniform": torch.ones(count, device=device), "skewed": 1 / (1.0 + ranks)}[routing]
    ids = torch.multinomial(popularity.expand(tokens, count), top_k)
    return ids.int(), torch.randn(tokens, top_k, device=device).softmax(dim=1)
