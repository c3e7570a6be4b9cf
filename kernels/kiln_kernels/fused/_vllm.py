"""Sends a GLM model's small steps to the fused kernels. vLLM calls this once it has built the model."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from kiln_kernels import _library, fused
from kiln_kernels.fused import _attention, _experts, _indexer
from kiln_kernels.fused._part import SWITCH, is_small_step, leave_to_vllm, logger
from kiln_vllm import switches


def enable(model: torch.nn.Module, config: Any) -> None:
    """Switches each part of each layer that can be, and logs one line on what was chosen."""
    if not switches.is_on(SWITCH):
        return
    if obstacle := _obstacle(config):
        logger.warning_once("%s is set, but falling back to vLLM's own kernels: %s", SWITCH, obstacle)
        return
    parts: set[str] = set()

    def accepts(part: str, obstacle: str | None) -> bool:
        if obstacle:
            leave_to_vllm(part, obstacle)
        else:
            parts.add(part)
        return obstacle is None

    layers: list[Any] = [each for each in model.modules() if hasattr(each, "post_attention_layernorm")]
    for layer in layers:
        attention = layer.self_attn
        if accepts(_attention.NAME, _attention.obstacle(attention)):
            _try_first(attention, _attention.forward)
        if attention.indexer is not None and accepts(_indexer.NAME, _indexer.obstacle(attention.indexer)):
            _indexer.served.add(attention.indexer.k_cache.prefix)
        # The draft's experts are BF16, and so is its router's output.
        is_draft = layer.layer_idx >= config.model_config.hf_config.num_hidden_layers
        has_experts = hasattr(layer.mlp, "experts") and not is_draft
        if has_experts and accepts(_experts.NAME, _experts.obstacle(layer.mlp)):
            _try_first(layer.mlp, _experts.forward)
        if config.parallel_config.tensor_parallel_size == 1:  # or the all-reduce does them
            parts.add("norms")
            _try_first(layer.input_layernorm, _add_norm)
            _try_first(layer.post_attention_layernorm, _add_norm)
    if parts:
        names = "; ".join(sorted(parts))
        logger.info_once("Using kiln's fused decode kernels up to %d tokens for: %s", fused.MAX_TOKENS, names)


def _obstacle(config: Any) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
        return "the GPU is not an H100 or H200"
    if model.dtype != torch.bfloat16 or model.hf_config.hidden_size != fused.HIDDEN:
        return f"the model is not {fused.HIDDEN} wide in bfloat16"
    others = {
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "LoRA": config.lora_config is not None,
        "data parallelism": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel or parallel.enable_eplb,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "returning the routed experts": config.aux_output_config.enable_return_routed_experts,
    }
    if on := [name for name, is_on in others.items() if is_on]:
        return f"{on[0]} is on"
    try:
        _library.load("fused")
    except _library.LibraryError as error:
        return str(error)
    return None


def _try_first(module: Any, fast: Callable[..., Any]) -> None:
    """The module's own `forward` then runs only where `fast` returns None."""
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = fast(module, *args, **kwargs)
        return own(*args, **kwargs) if result is None else result

    module.forward = forward


def _add_norm(
    norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if residual is None or not (is_small_step(x) and is_small_step(residual)):
        return None
    fused.add_norm(x, residual, norm.weight, norm.variance_epsilon)
    return x, residual
