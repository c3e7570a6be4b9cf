"""A small GLM's log-probabilities in plain float32, from its files and with none of vLLM's code."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from kiln_vllm.small_glm import design as d
from kiln_vllm.small_glm.design import NOPE, ROPE, Design
from kiln_vllm.small_glm.matrices import dequantize


class Reference:
    """It attends to every earlier token, as the model does until there are more than the indexer keeps."""

    def __init__(self, design: Design, folder: Path) -> None:
        self.design = design
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        places = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
        self._files = {file: safe_open(folder / file, "pt") for file in set(places.values())}
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for name, file in places.items():
            module, _, part = name.rpartition(".")
            self._parts[module][part] = file

    def log_probabilities(self, sequences: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """For each sequence, row N is the distribution of the token that follows token N."""
        lengths = [len(sequence) for sequence in sequences]
        if max(lengths) > d.INDEX_TOP_K:
            raise ValueError(f"the reference has no indexer, so it stops at {d.INDEX_TOP_K} tokens")
        tokens = torch.tensor([token for sequence in sequences for token in sequence], device=self.device)
        x = self._load("model.embed_tokens")["weight"][tokens].float()
        for layer in range(self.design.layers):
            name = f"model.layers.{layer}"
            x = x + self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", lengths)
            block = self._mlp if layer < self.design.dense_layers else self._moe
            x = x + block(self._norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
        logits = self._linear(self._norm(x, "model.norm"), "lm_head")
        return list(logits.log_softmax(-1).split(lengths))

    def _load(self, module: str) -> dict[str, torch.Tensor]:
        return {
            part: self._files[file].get_tensor(f"{module}.{part}").to(self.device)
            for part, file in self._parts[module].items()
        }

    def _linear(self, x: torch.Tensor, module: str) -> torch.Tensor:
        return x @ dequantize(self._load(module)).T

    def _norm(self, x: torch.Tensor, module: str) -> torch.Tensor:
        return torch.rms_norm(x, x.shape[-1:], self._load(module)["weight"].float(), d.NORM_EPSILON)

    def _mlp(self, x: torch.Tensor, name: str) -> torch.Tensor:
        gate, up = self._linear(x, f"{name}.gate_proj"), self._linear(x, f"{name}.up_proj")
        return self._linear(torch.nn.functional.silu(gate) * up, f"{name}.down_proj")

    def _moe(self, x: torch.Tensor, name: str) -> torch.Tensor:
        scores = self._linear(x, f"{name}.gate").sigmoid()
        chosen = (scores + self._load(f"{name}.gate")["e_score_correction_bias"]).topk(d.TOP_K).indices
        shares = scores.gather(1, chosen)
        shares *= d.ROUTED_SCALE / shares.sum(-1, keepdim=True)
        out = self._mlp(x, f"{name}.shared_experts")
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            out[rows] += shares[rows, slots, None] * self._mlp(x[rows], f"{name}.experts.{expert}")
        return out

    def _attention(self, x: torch.Tensor, name: str, lengths: list[int]) -> torch.Tensor:
        heads = self.design.heads
        positions = torch.cat([torch.arange(length, device=self.device) for length in lengths])
        query = self._norm(self._linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
        query = self._linear(query, f"{name}.q_b_proj").unflatten(1, (heads, -1))
        latent, turned = self._linear(x, f"{name}.kv_a_proj_with_mqa").split([self.design.kv_rank, ROPE], 1)
        latent = self._norm(latent, f"{name}.kv_a_layernorm")
        key, value = (
            self._linear(latent, f"{name}.kv_b_proj").unflatten(1, (heads, -1)).split([NOPE, d.VALUE], 2)
        )
        query = torch.cat([query[..., :NOPE], _rotate(query[..., NOPE:], positions)], 2)
        key = torch.cat([key, _rotate(turned[:, None], positions).expand(-1, heads, -1)], 2)
        outputs = []
        for q, k, v in zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True):
            scores = torch.einsum("qhd,khd->hqk", q, k) / (NOPE + ROPE) ** 0.5
            scores += torch.full_like(scores[0], -torch.inf).triu(1)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
        return self._linear(torch.cat(outputs), f"{name}.o_proj")


def _rotate(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Neighbouring channels turn as one complex number."""
    angles = positions[:, None, None] * d.ROPE_THETA ** (-torch.arange(0, ROPE, 2, device=x.device) / ROPE)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
