"""An estimate of what one rank's GPU must hold."""

import re
from dataclasses import dataclass

from kiln_vllm.checkpoint import glm
from kiln_vllm.checkpoint.folder import Checkpoint
from kiln_vllm.checkpoint.serving import Serving

# Activations, graphs, communication buffers and CUDA itself. See docs/operate/checkpoints.md.
WORKING_BYTES = 10 * 2**30
_WHOLE_ON_EACH_RANK = re.compile(r"q_a_proj|kv_a_proj|\.indexer\.|\.gate\.|eh_proj|norm")


@dataclass(frozen=True)
class Estimate:
    weight_bytes: int
    token_bytes: int | None  # None for a model whose cache cannot be told from its config

    def tokens(self, usable_bytes: float) -> int | None:
        """How many tokens of cache fit beside the weights."""
        room = max(0, usable_bytes - self.weight_bytes - WORKING_BYTES)
        return int(room // self.token_bytes) if self.token_bytes else None


def estimate(checkpoint: Checkpoint, serving: Serving) -> Estimate:
    config = checkpoint.config
    draft = f"model.layers.{config.get('num_hidden_layers')}."
    weights = sum(
        tensor.size / (1 if _WHOLE_ON_EACH_RANK.search(name) else serving.ranks)
        for name, tensor in checkpoint.tensors.items()
        if serving.drafts or not name.startswith(draft)
    )
    try:
        token_bytes = int(_token_bytes(checkpoint, serving) / serving.stages)
    except (KeyError, TypeError, ZeroDivisionError):
        token_bytes = None
    return Estimate(int(weights / serving.stages), token_bytes)


def _token_bytes(checkpoint: Checkpoint, serving: Serving) -> float:
    config = checkpoint.config
    layers = config["num_hidden_layers"] + serving.drafts
    if not config.get("kv_lora_rank"):
        heads = config.get("num_key_value_heads") or config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] / config["num_attention_heads"]
        return float(layers * 2 * max(1, heads / serving.ranks) * width * serving.cache_bytes)
    # Every rank holds the whole latent cache, and each indexer's FP8 key with its scale.
    latent = layers * (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * serving.cache_bytes
    indexers = sum(glm.indexer_layers(config)) + serving.drafts if "index_head_dim" in config else 0
    return float(latent + indexers * (config.get("index_head_dim", 0) + 4))
