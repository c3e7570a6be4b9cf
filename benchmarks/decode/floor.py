"""The bytes that one rank must read in a decode step of GLM-5.2 in NVFP4, from its config.json alone."""

import json
from fnmatch import fnmatchcase

from kiln_kernels._expert_load import shares
from kiln_vllm.checkpoint.glm import MODEL_TYPE, indexer_layers

from .server import BenchmarkError

BF16, NVFP4 = 2, 1 / 2 + 1 / 16
DRAFTS = 3


def read_config(path):
    try:
        config = json.loads(path.read_bytes())
        known = config["model_type"], config["quantization_config"].get("quant_algo")
        if known != (MODEL_TYPE, "NVFP4"):
            raise BenchmarkError(f"{path} is not of GLM-5.2 in NVFP4, the one model whose floor is known")
        step_bytes(config, requests=1, context=1)
    except OSError as error:
        raise BenchmarkError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise BenchmarkError(f"{path} lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise BenchmarkError(f"{path} is not a model's config: {error}") from None
    return config


def experts_read(config, tokens):
    """How many are expected, if each token chooses its own at random, with GLM-5.2's load on them."""
    load, choices, read = shares(config["n_routed_experts"]), config["num_experts_per_tok"], 0
    for rank, share in enumerate(load):
        chance = min(1, choices * share / sum(load[rank:]))  # a token takes no expert twice
        choices -= chance
        read += 1 - (1 - chance) ** tokens
    return read


def step_bytes(config, requests, context, shared=0, ranks=1):
    """By part. `shared` tokens of the context are the same for all requests, and are counted once.

    Where vLLM could read less, this counts the least: a request's tokens all select the same rows of the
    cache, and each pass of the draft has one token for each request.
    """
    layers, dense = config["num_hidden_layers"], config["first_k_dense_replace"]
    hidden, heads = config["hidden_size"], config["num_attention_heads"] / ranks
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    index_heads, index_dim = config["index_n_heads"], config["index_head_dim"]

    def mlp(width):
        return 3 * hidden * width / ranks

    def stored(layer, part):
        ignored = config["quantization_config"]["ignore"]
        name = f"model.layers.{layer}.{part}"
        return BF16 if any(fnmatchcase(name, pattern) for pattern in ignored) else NVFP4

    def attention(layer):
        latent = hidden * (q_rank + kv_rank + rope)
        by_head = q_rank * (nope + rope) + kv_rank * (nope + value) + value * hidden
        return (latent + heads * by_head) * stored(layer, "self_attn.o_proj")

    def feed_forward(layer):
        if layer < dense:
            return mlp(config["intermediate_size"]) * stored(layer, "mlp.down_proj")
        width = config["n_shared_experts"] * config["moe_intermediate_size"]
        router = config["n_routed_experts"] * hidden * BF16
        return router + mlp(width) * stored(layer, "mlp.shared_experts.down_proj")

    def experts(layer, tokens):
        one = mlp(config["moe_intermediate_size"]) * stored(layer, "mlp.experts.0.down_proj")
        return experts_read(config, tokens) * one

    head = config["vocab_size"] / ranks * hidden * BF16
    indexer = (q_rank * index_heads * index_dim + hidden * (index_dim + index_heads)) * BF16
    # A key is in FP8, with a float32 scale.
    keys = (shared + requests * (context - shared)) * (index_dim + 4)
    rows = requests * min(context, config["index_topk"]) * (kv_rank + rope) * BF16
    indexers = sum(indexer_layers(config))
    draft_indexers = 1 if config.get("index_share_for_mtp_iteration") else DRAFTS
    draft = 2 * hidden * hidden * BF16 + attention(layers) + feed_forward(layers) + head
    return {
        "experts": sum(experts(layer, requests * (DRAFTS + 1)) for layer in range(dense, layers)),
        "other weights": sum(attention(n) + feed_forward(n) for n in range(layers))
        + indexers * indexer
        + head,
        "draft's experts": DRAFTS * experts(layers, requests),
        "draft's other weights": DRAFTS * draft + draft_indexers * indexer,
        "selected rows": (layers + DRAFTS) * rows,
        "indexer keys": (indexers + draft_indexers) * keys,
    }
