"""Choose which parts of each layer send their small steps to the fused kernels."""

from typing import Any

import torch

from kiln_kernels import fused
from kiln_vllm.features.fused_decode import attention, experts, indexer, prompts
from kiln_vllm.features.fused_decode.norm import Norm
from kiln_vllm.features.fused_decode.parts import FEATURE, leave_to_vllm
from kiln_vllm.plugin.on_build import target_and_draft
from kiln_vllm.upstream import DeepseekV32DecoderLayer


def enable(model: torch.nn.Module, config: Any) -> None:
    settings = config.model_config.hf_config
    too_wide = f"the model is not {fused.HIDDEN} wide" if settings.hidden_size != fused.HIDDEN else None
    if not (FEATURE.can_run(config) and FEATURE.suits(too_wide)):
        return
    parts: set[str] = set()

    def accepts(part: str, objection: str | None) -> bool:
        if objection:
            leave_to_vllm(part, objection)
        else:
            parts.add(part)
        return objection is None

    for layer in [each for each in model.modules() if isinstance(each, DeepseekV32DecoderLayer)]:
        own = layer.self_attn
        own.is_fused = accepts(attention.NAME, attention.objection(own))
        own.turns_prompts = accepts(prompts.NAME, prompts.objection(own))
        if own.indexer is not None and accepts(indexer.NAME, indexer.objection(own.indexer)):
            indexer.served.add(own.indexer.k_cache.prefix)
        # The draft's experts are BF16.
        if isinstance(layer.mlp, experts.MoE) and layer.layer_idx < settings.num_hidden_layers:
            layer.mlp.is_fused = accepts(experts.NAME, experts.objection(layer.mlp))
        if config.parallel_config.tensor_parallel_size == 1:  # or the all-reduce does them
            parts.add("norms")
            layer.input_layernorm = Norm(fused.HIDDEN, eps=settings.rms_norm_eps)
            layer.post_attention_layernorm = Norm(fused.HIDDEN, eps=settings.rms_norm_eps)
    if FEATURE.suits(None if parts else "it suits no part of a layer; the log's warnings say why"):
        FEATURE.report_active(f"for: {'; '.join(sorted(parts))}")


Model, Draft = target_and_draft(enable)
