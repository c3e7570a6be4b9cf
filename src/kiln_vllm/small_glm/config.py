"""config.json and its side files, with the keys that the published checkpoints have."""

from typing import Any

from kiln_vllm.small_glm import design as d
from kiln_vllm.small_glm.design import Design

_NVFP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
_FP8 = {"dynamic": False, "num_bits": 8, "type": "float"}
_PRODUCER = {"name": "modelopt", "version": "0.46.0"}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def files(design: Design, stop_ids: list[int]) -> dict[str, dict[str, Any]]:
    found = {
        "config.json": model_config(design, stop_ids),
        "generation_config.json": {
            "eos_token_id": stop_ids,
            "pad_token_id": stop_ids[0],
            "temperature": 1.0,
            "top_p": 0.95,
        },
    }
    if design.quantization != "fp8":
        settings = _modelopt(design)
        older: dict[str, Any] = {
            key: settings[key] for key in ("quant_algo", "quantized_layers") if key in settings
        }
        older |= {"kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": settings["ignore"]}
        found["hf_quant_config.json"] = {"producer": _PRODUCER, "quantization": older}
    return found


def model_config(design: Design, stop_ids: list[int]) -> dict[str, Any]:
    layers = range(design.layers)
    return {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "dtype": "bfloat16",
        "vocab_size": design.vocabulary,
        "eos_token_id": stop_ids,
        "pad_token_id": stop_ids[0],
        "tie_word_embeddings": False,
        "hidden_size": design.hidden,
        "hidden_act": "silu",
        "rms_norm_eps": d.NORM_EPSILON,
        "num_hidden_layers": design.layers,
        "first_k_dense_replace": design.dense_layers,
        "layer_types": ["deepseek_sparse_attention" for _ in layers],
        "mlp_layer_types": ["dense" if layer < design.dense_layers else "sparse" for layer in layers],
        "num_nextn_predict_layers": 1,
        "intermediate_size": design.dense_width,
        "moe_intermediate_size": design.expert_width,
        "moe_layer_freq": 1,
        "n_routed_experts": design.experts,
        "num_experts": 256,  # pruning leaves this as it was
        "n_shared_experts": 1,
        "num_experts_per_tok": d.TOP_K,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "moe_router_dtype": "float32",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": d.ROUTED_SCALE,
        "num_attention_heads": design.heads,
        "num_key_value_heads": design.heads,
        "head_dim": d.NOPE,
        "q_lora_rank": design.q_rank,
        "kv_lora_rank": design.kv_rank,
        "qk_head_dim": d.NOPE + d.ROPE,
        "qk_nope_head_dim": d.NOPE,
        "qk_rope_head_dim": d.ROPE,
        "v_head_dim": d.VALUE,
        "index_n_heads": d.INDEX_HEADS,
        "index_head_dim": d.INDEX_DIM,
        "index_topk": d.INDEX_TOP_K,
        "index_topk_freq": d.INDEX_EVERY if design.shared_indexers else 1,
        "index_skip_topk_offset": design.leading_indexers,
        "index_topk_pattern": None,
        "index_share_for_mtp_iteration": design.shared_indexers,
        "indexer_types": ["full" if design.runs_indexer(layer) else "shared" for layer in layers],
        "max_position_embeddings": d.CONTEXT,
        "rope_parameters": {"rope_type": "default", "rope_theta": d.ROPE_THETA},
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "quantization_config": _block_fp8(design) if design.quantization == "fp8" else _modelopt(design),
    }


def _modelopt(design: Design) -> dict[str, Any]:
    sparse = range(design.dense_layers, design.layers + design.quantized_mtp)
    mtp = [] if design.quantized_mtp else [f"model.layers.{design.layers}*"]
    common = {"quant_method": "modelopt", "producer": _PRODUCER, "kv_cache_scheme": _FP8}
    if design.quantization == "mixed":
        dense = [f"{layer}.mlp.{name}" for layer in range(design.dense_layers) for name in _PROJECTIONS]
        table: dict[str, Any] = {f"model.layers.{name}": {"quant_algo": "FP8"} for name in dense}
        for layer in sparse:
            table[f"model.layers.{layer}.mlp.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
        return common | {"quant_algo": "MIXED_PRECISION", "quantized_layers": table, "ignore": mtp}
    ignore = ["lm_head", "model.embed_tokens"]
    ignore += [f"model.layers.{layer}{'.*' if layer else '*'}" for layer in range(design.dense_layers)]
    ignore += [f"model.layers.{n}.{part}*" for n in sparse for part in ("mlp.shared_experts", "self_attn")]
    group = {"weights": _NVFP4, "input_activations": _NVFP4, "targets": ["Linear"]}
    return common | {"quant_algo": "NVFP4", "config_groups": {"group_0": group}, "ignore": ignore + mtp}


def _block_fp8(design: Design) -> dict[str, Any]:
    plain = ["input_layernorm", "post_attention_layernorm", "mlp.gate", "mlp.gate.e_score_correction_bias"]
    # The makers' list has "indexers_proj", which names no module. The tensor is indexer.weights_proj.
    plain += [f"self_attn.{name}" for name in ("q_a_layernorm", "kv_a_layernorm", "indexers_proj")]
    names = [f"{layer}.{name}" for layer in range(design.layers + 1) for name in plain]
    names += [f"{design.layers}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "model.embed_tokens", *(f"model.layers.{n}" for n in names)],
    }
