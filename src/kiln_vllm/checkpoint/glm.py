"""Faults of a GLM checkpoint that vLLM would meet late, or not at all.

vLLM does not notice a tensor missing from a quantized checkpoint, and serves whatever was in that memory.
"""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from kiln.formats.safetensors import Tensor
from kiln_vllm.checkpoint.folder import Checkpoint
from kiln_vllm.checkpoint.serving import Serving

MODEL_TYPE = "glm_moe_dsa"
_SIZES = ("num_hidden_layers", "first_k_dense_replace", "n_routed_experts", "num_attention_heads")
_ATTENTION = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj", "o_proj")
_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "self_attn.q_a_layernorm",
    "self_attn.kv_a_layernorm",
)
_INDEXER = ("wq_b", "wk", "k_norm", "weights_proj")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MTP = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
_FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"} | dict.fromkeys(
    _ATTENTION[:2], "fused_qkv_a_proj"
)

Modules = dict[str, dict[str, Tensor]]


def indexer_layers(config: dict[str, Any]) -> list[bool]:
    """Whether each layer but the MTP layer runs an indexer of its own."""
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        return [kind not in ("shared", "S") for kind in kinds]
    every, offset = max(config.get("index_topk_freq", 1), 1), config.get("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % every == 0 for layer in range(config["num_hidden_layers"])]


def is_tested(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.quantization
    return _algorithm(settings) in ("NVFP4", "MIXED_PRECISION") or (
        settings.get("quant_method") == "fp8" and settings.get("weight_block_size") == [128, 128]
    )


def unusual_settings(config: dict[str, Any]) -> list[str]:
    """The keys in which its arithmetic differs from GLM-5.2's, or which it lacks."""
    usual = {"n_group": 1, "n_shared_experts": 1, "norm_topk_prob": True, "scoring_func": "sigmoid"}
    usual |= {"indexer_rope_interleave": True, "tie_word_embeddings": False, "hidden_act": "silu"}
    found = [key for key, value in usual.items() if config.get(key, value) != value]
    rope = config.get("rope_parameters")
    if (
        not isinstance(rope, dict)
        or rope.get("rope_type", "default") != "default"
        or "rope_theta" not in rope
    ):
        found.append("rope_parameters")
    sizes = ("index_topk", "index_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "kv_lora_rank")
    needed = (*sizes, "num_experts_per_tok", "routed_scaling_factor", "rms_norm_eps")
    return found + [key for key in needed if not isinstance(config.get(key), int | float)]


def faults(checkpoint: Checkpoint, serving: Serving) -> Iterator[str]:
    config = checkpoint.config
    if absent := [key for key in _SIZES if type(config.get(key)) is not int or not 0 <= config[key] < 4096]:
        yield f"config.json has no usable {absent[0]}"
        return
    modules: Modules = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        module, _, part = name.rpartition(".")
        modules[module][part] = tensor
    modules = dict(modules)

    layers, indexers = config["num_hidden_layers"], indexer_layers(config)
    if len(indexers) != layers or indexers[:1] != [True]:
        yield f"config.json must give each of its {layers} layers an indexer type, and the first its own"
        return
    if config["num_attention_heads"] % serving.ranks:
        yield f"{config['num_attention_heads']} heads cannot be divided among {serving.ranks} ranks"
    drafts = serving.drafts and any(f"model.layers.{layers}.{name}" in modules for name in _MTP)
    if serving.drafts and not drafts:
        yield f"it has no MTP layer (model.layers.{layers}); serve it with --speculative-config None"

    needed = list(_needed(config, [*indexers, True] if drafts else indexers))
    yield from _some("lacks", [name for name in needed if name not in modules])
    stored = {name: modules[name] for name in needed if name in modules}
    yield from _expert_count(config, stored)
    yield from _kernels(checkpoint, stored, serving)
    if is_tested(checkpoint):
        yield from _some("lacks", [gap for name in stored for gap in _missing_parts(name, stored[name])])
        yield from _disagreements(checkpoint.quantization, stored)
        yield from _uneven_scales(stored)


def _needed(config: dict[str, Any], indexers: list[bool]) -> Iterator[str]:
    yield from ("model.embed_tokens", "model.norm")
    if not config.get("tie_word_embeddings"):
        yield "lm_head"
    for layer, indexer in enumerate(indexers):
        names = [*_NORMS, *(f"self_attn.{name}" for name in _ATTENTION)]
        names += [f"self_attn.indexer.{name}" for name in _INDEXER if indexer]
        names += _MTP if layer == config["num_hidden_layers"] else []
        blocks = ["mlp"]
        if layer >= config["first_k_dense_replace"]:
            names.append("mlp.gate")
            blocks = [f"mlp.experts.{expert}" for expert in range(config["n_routed_experts"])]
            blocks += ["mlp.shared_experts"] if config.get("n_shared_experts", 1) else []
        names += [f"{block}.{name}" for block in blocks for name in _PROJECTIONS]
        yield from (f"model.layers.{layer}.{name}" for name in names)


def _some(
    verb: str, names: list[str], mend: str = "its config.json does not fit its weights"
) -> Iterator[str]:
    if names:
        more = f" and {len(names) - 1:,} more" if names[1:] else ""
        yield f"it {verb} {names[0]}{more}: {mend}"


def _expert_count(config: dict[str, Any], stored: Modules) -> Iterator[str]:
    routers = [
        parts["weight"] for name, parts in stored.items() if name.endswith(".gate") and "weight" in parts
    ]
    stated = config["n_routed_experts"]
    for count in {rows for router in routers for rows in router.shape[:1]} - {stated}:
        yield f"a router scores {count} experts, but config.json has n_routed_experts {stated}"


def _kernels(checkpoint: Checkpoint, stored: Modules, serving: Serving) -> Iterator[str]:
    """The image compiles Marlin's expert kernels for few types, and NVFP4 in groups of 16."""
    experts = [parts for name, parts in stored.items() if ".experts." in name]
    types = {tensor.dtype for parts in experts for tensor in parts.values()}
    dtype = serving.dtype or checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if serving.marlin_types is not None:
        if "I32" in types and not any("_u" in each for each in serving.marlin_types):
            yield "its experts are integers, for which this image has no Marlin; try --moe-backend humming"
        half = dtype in ("float16", "half") and "U8" in types
        if half and not any(each.startswith("float16") for each in serving.marlin_types):
            yield "this image has no Marlin for float16; serve it with --dtype bfloat16"
    for parts in experts:
        if "weight_scale_2" in parts and "weight" in parts and "weight_scale" in parts:
            if parts["weight"].size != 8 * parts["weight_scale"].size:
                yield "its NVFP4 experts do not have a scale for every 16 weights, which the kernels need"
            break


def _missing_parts(name: str, parts: dict[str, Tensor]) -> list[str]:
    dtype = parts["weight"].dtype if "weight" in parts else ""
    needed = ["weight", *(["e_score_correction_bias"] if name.endswith(".gate") else [])]
    if dtype == "U8":
        needed += ["weight_scale", "weight_scale_2"]
    elif dtype.startswith("F8") and "weight_scale" not in parts:
        needed.append("weight_scale_inv")
    return [f"{name}.{part}" for part in needed if part not in parts]


def _algorithm(settings: dict[str, Any]) -> str:
    modelopt = str(settings.get("quant_method")).startswith("modelopt")
    return str(settings.get("quant_algo")).upper() if modelopt else ""


def _disagreements(settings: dict[str, Any], stored: Modules) -> Iterator[str]:
    """Layers that the config and the tensors quantize differently. A doubtful match counts as agreement."""
    layers: dict[str, tuple[str, bool]] = {}
    for name, parts in stored.items():
        parent, _, last = name.rpartition(".")
        if last in _ATTENTION + _PROJECTIONS and "weight" in parts:
            block, is_expert, _ = name.partition(".experts.")
            in_vllm = f"{block}.experts" if is_expert else f"{parent}.{_FUSED.get(last, last)}"
            layers.setdefault(in_vllm, (name, parts["weight"].dtype not in ("BF16", "F16", "F32")))

    ignore, table = list(map(str, settings["ignore"])), settings.get("quantized_layers") or {}
    plain, packed = [], []
    for in_vllm, (name, is_quantized) in layers.items():
        ignored = any(fnmatchcase(in_vllm, each) for each in ignore)
        related = ignored or any(
            each in name or each in in_vllm or fnmatchcase(name, each) for each in ignore
        )
        if _algorithm(settings) == "MIXED_PRECISION" and not (name in table or in_vllm in table):
            related = True
        if is_quantized and ignored:
            packed.append(in_vllm)
        elif not is_quantized and not related:
            plain.append(in_vllm)
    yield from _some("does not quantize", plain, "add such layers to the quantization config's ignore list")
    yield from _some("quantizes", packed, "take such layers off the quantization config's ignore list")


def _uneven_scales(stored: Modules) -> Iterator[str]:
    """vLLM gives two fused NVFP4 matrices the larger scale. kiln mends that only for routed experts."""
    scales: dict[str, set[bytes]] = defaultdict(set)
    for name, parts in stored.items():
        parent, _, last = name.rpartition(".")
        if last in _FUSED and ".experts." not in name and (scale := parts.get("weight_scale_2")):
            with scale.file.open("rb") as stream:
                stream.seek(scale.offset)
                scales[f"{parent}.{_FUSED[last]}"].add(stream.read(scale.size))
    uneven = [name for name, values in scales.items() if len(values) > 1]
    mend = "its output would be wrong. Export each fused pair with one global scale, or leave it in BF16"
    yield from _some("has two global scales in", uneven, mend)
