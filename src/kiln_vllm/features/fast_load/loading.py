"""What the patch `fast-load` calls.

Nearly all of GLM-5.2's tensors are its experts', and vLLM spends more on each in Python than on its bytes.
So those are read a layer at a time, and vLLM loads all else.
"""

import time
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts

from kiln.formats.safetensors import Tensor, read_header
from kiln_vllm.features.fast_load import expert_reader
from kiln_vllm.switches import is_on

logger = init_logger("vllm.kiln.loading")

SWITCH = "KILN_FAST_LOAD"
# These leave an expert's bytes as the checkpoint has them, until all are loaded.
_PLAIN_METHODS = ("ModelOptNvFp4FusedMoE", "UnquantizedFusedMoEMethod")


def experts_at_once() -> int:
    """For rearranging Marlin's scales, where each call waits for the GPU four times."""
    return 32 if is_on(SWITCH) else 1


def load_weights(loader: Any, model: Any, model_config: Any) -> Any:
    """The names of the parameters that were loaded."""
    if is_on(SWITCH):
        began = time.perf_counter()
        stored = _stored(loader, model, model_config)
        if stacks := dict(_stacks(model, stored) if stored else ()):
            loader.counter_before_loading_weights = began
            taken = {name for stack in stacks.values() for name in stack.tensors}
            loaded = model.load_weights(_tensors({k: v for k, v in stored.items() if k not in taken}))
            expert_reader.fill(list(stacks.values()))
            logger.info("Read %d of %d tensors with kiln's reader of experts", len(taken), len(stored))
            return loaded | stacks.keys()
        logger.info(
            "vLLM reads all of %s: kiln's reader does not suit its experts or flags", type(model).__name__
        )
    return model.load_weights(loader.get_all_weights(model_config, model))


def _stored(loader: Any, model: Any, model_config: Any) -> dict[str, Tensor]:
    """The tensors that the model may use. None, if vLLM must read them all."""
    asked = loader.load_config
    if (
        not type(model).__module__.startswith("vllm.models.deepseek_v32.")
        or not any(map(_is_plain, model.modules()))
        or asked.load_format != "auto"
        or asked.safetensors_load_strategy
        or asked.model_loader_extra_config
        or asked.shuffle_safetensors_files
    ):
        return {}
    _, files, are_safetensors, _ = loader._prepare_weights(
        model_config.model, None, model_config.revision, True, None
    )
    is_unused = getattr(model, "is_unused_checkpoint_weight", lambda name: False)
    return {
        name: tensor
        for file in (sorted(files) if are_safetensors else ())
        for name, tensor in sorted(read_header(Path(file)).items())
        if not is_unused(name)
    }


def _stacks(model: Any, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, expert_reader.Stack]]:
    for path, layer in model.named_modules():
        if _is_plain(layer):
            place = layer.moe_config.tp_rank, layer.moe_config.tp_size
            for name, parameter in layer.named_parameters(recurse=False):
                # Whatever would change a tensor as it loads has put a loader of its own there.
                if getattr(parameter, "weight_loader", None) == layer.weight_loader and (
                    stack := expert_reader.stack_of(name, parameter, layer.layer_name, stored, *place)
                ):
                    yield f"{path}.{name}", stack


def _is_plain(layer: Any) -> bool:
    """Whether it holds experts, in the checkpoint's order and with an equal slice for each rank."""
    if type(layer) is not RoutedExperts:
        return False
    settings = layer.moe_config
    return (
        type(layer.quant_method).__name__ in _PLAIN_METHODS
        and not (settings.moe_parallel_config.use_ep or settings.moe_parallel_config.enable_eplb)
        and not (settings.tp_shard_with_padding or layer.shared_expert_online_loader)
    )


def _tensors(stored: Mapping[str, Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, names in groupby(stored, lambda name: stored[name].file):
        with safe_open(path, framework="pt") as file:
            for name in names:
                yield name, file.get_tensor(name)
