"""GLM's forward pass in plain float32, from a checkpoint's files and with none of vLLM's code.

tests/vllm/test_small_glm.py holds it to Transformers' GlmMoeDsa. A `name` is a module's in the checkpoint.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from kiln_vllm.checkpoint import folder, glm
from kiln_vllm.small_glm.matrices import dequantize

_ROWS = 512  # of queries at a time, which bounds the memory of a long prompt


class Reference:
    def __init__(self, place: Path, fp8_indexer: bool = False) -> None:
        """With `fp8_indexer`, the indexers' queries and keys are rounded to FP8, as a server stores them."""
        checkpoint = folder.read(place)
        self.config, self.fp8_indexer = checkpoint.config, fp8_indexer
        self.layers: int = self.config["num_hidden_layers"]
        self.indexers = [*glm.indexer_layers(self.config), True]  # the draft's is the last
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._files = {file: safe_open(file, "pt") for file in {t.file for t in checkpoint.tensors.values()}}
        self._parts: dict[str, dict[str, Path]] = defaultdict(dict)
        for name, tensor in checkpoint.tensors.items():
            module, _, part = name.rpartition(".")
            self._parts[module][part] = tensor.file

    def log_probabilities(self, sequences: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """For each sequence, row N is the distribution of the token that follows token N."""
        lengths = [len(sequence) for sequence in sequences]
        x = self.embed([token for sequence in sequences for token in sequence])
        for layer in range(self.layers):
            name = f"model.layers.{layer}"
            each = self.norm(x, f"{name}.input_layernorm").split(lengths)
            if self.indexers[layer]:
                seen = [self.select(rows, f"{name}.self_attn") for rows in each]
            x = x + torch.cat(
                [self.attend(*pair, f"{name}.self_attn") for pair in zip(each, seen, strict=True)]
            )
            normed = self.norm(x, f"{name}.post_attention_layernorm")
            block = self.mlp if layer < self.config["first_k_dense_replace"] else self.moe
            x = x + block(normed, f"{name}.mlp")
        return list(self.linear(self.norm(x, "model.norm"), "lm_head").log_softmax(-1).split(lengths))

    def load(self, name: str) -> dict[str, torch.Tensor]:
        return {
            part: self._files[file].get_tensor(f"{name}.{part}").to(self.device)
            for part, file in self._parts[name].items()
        }

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.load("model.embed_tokens")["weight"][list(tokens)].float()

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return x @ dequantize(self.load(name)).T

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.rms_norm(x, x.shape[-1:], self.load(name)["weight"].float(), self.config["rms_norm_eps"])

    def draft_input(self, hidden: torch.Tensor, following: Sequence[int]) -> torch.Tensor:
        """From the target's last residual, and the token that follows each of its rows."""
        name, embedded = f"model.layers.{self.layers}", self.embed(following)
        embedded[0] = 0
        halves = (
            self.norm(embedded, f"{name}.enorm"),
            self.norm(self.norm(hidden, "model.norm"), f"{name}.hnorm"),
        )
        return self.linear(torch.cat(halves, 1), f"{name}.eh_proj")

    def mlp(self, x: torch.Tensor, name: str) -> torch.Tensor:
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(torch.nn.functional.silu(gate) * up, f"{name}.down_proj")

    def router_logits(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return x @ self.load(f"{name}.gate")["weight"].float().T

    def biased_scores(self, logits: torch.Tensor, name: str) -> torch.Tensor:
        return logits.sigmoid() + self.load(f"{name}.gate")["e_score_correction_bias"]

    def route_weights(self, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        scores = logits.gather(1, chosen).sigmoid()
        scale: float = self.config["routed_scaling_factor"]
        return scale * scores / (scores.sum(1, keepdim=True) + 1e-20)

    def moe(self, x: torch.Tensor, name: str) -> torch.Tensor:
        logits = self.router_logits(x, name)
        chosen = self.biased_scores(logits, name).topk(self.config["num_experts_per_tok"]).indices
        return self.experts(x, chosen, self.route_weights(logits, chosen), name)

    def experts(
        self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor, name: str
    ) -> torch.Tensor:
        out = self.mlp(x, f"{name}.shared_experts")
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            out[rows] += weights[rows, slots, None] * self.mlp(x[rows], f"{name}.experts.{expert}")
        return out

    def select(self, x: torch.Tensor, name: str) -> torch.Tensor:
        """For each token of one sequence, whether it attends to each other."""
        seen = torch.ones(len(x), len(x), dtype=torch.bool, device=self.device).tril()
        kept, width, rope = (self.config[key] for key in ("index_topk", "index_head_dim", "qk_rope_head_dim"))
        if len(x) <= kept:
            return seen
        norm = {part: each.float() for part, each in self.load(f"{name}.indexer.k_norm").items()}
        keys = torch.layer_norm(self.linear(x, f"{name}.indexer.wk"), [width], eps=1e-6, **norm)[:, None]
        queries = self.linear(self._query_latent(x, name), f"{name}.indexer.wq_b").unflatten(1, (-1, width))
        queries, keys = (torch.cat([self.rotate(t[..., :rope]), t[..., rope:]], 2) for t in (queries, keys))
        if self.fp8_indexer:
            queries, keys = _through_fp8(queries), _through_fp8(keys)
        shares = self.linear(x, f"{name}.indexer.weights_proj")
        for query, share, rows in zip(*(t[kept:].split(_ROWS) for t in (queries, shares, seen)), strict=True):
            scores = (share[:, None] @ (query @ keys[:, 0].T).relu())[:, 0].masked_fill(~rows, -torch.inf)
            rows.zero_().scatter_(1, scores.topk(kept).indices, True)
        return seen

    def attend(self, x: torch.Tensor, seen: torch.Tensor, name: str) -> torch.Tensor:
        keys = ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank")
        heads, nope, rope, rank = (self.config[key] for key in keys)
        query = self.linear(self._query_latent(x, name), f"{name}.q_b_proj").unflatten(1, (heads, -1))
        latent, turned = self.linear(x, f"{name}.kv_a_proj_with_mqa").split([rank, rope], 1)
        both = self.linear(self.norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj")
        key, value = both.unflatten(1, (heads, -1)).tensor_split([nope], 2)
        query = torch.cat([query[..., :nope], self.rotate(query[..., nope:])], 2) / (nope + rope) ** 0.5
        key = torch.cat([key, self.rotate(turned[:, None]).expand(-1, heads, -1)], 2)
        outputs = []
        for rows, mask in zip(query.split(_ROWS), seen.split(_ROWS), strict=True):
            scores = torch.einsum("qhd,khd->hqk", rows, key).masked_fill(~mask, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1))
        return self.linear(torch.cat(outputs), f"{name}.o_proj")

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        """Row N is at position N. Neighbouring channels turn as one complex number."""
        width, theta = x.shape[-1], self.config["rope_parameters"]["rope_theta"]
        speeds = theta ** (-torch.arange(0, width, 2, device=x.device) / width)
        angles = torch.arange(len(x), device=x.device)[:, None, None] * speeds
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    def _query_latent(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")


def _through_fp8(x: torch.Tensor) -> torch.Tensor:
    """Each vector has a power of two for its scale."""
    scale = (x.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float() * scale
