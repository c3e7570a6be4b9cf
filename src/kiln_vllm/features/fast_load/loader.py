"""vLLM's loader of weights, with the experts taken out of its hands.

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

from kiln.formats.safetensors import Tensor, read_header
from kiln_vllm.features.fast_load import expert_reader
from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import DefaultModelLoader, RoutedExperts

FEATURE = feature_of(__name__)
# These leave an expert's bytes as the checkpoint has them, until all are loaded.
_PLAIN_METHODS = ("ModelOptNvFp4FusedMoE", "UnquantizedFusedMoEMethod")


def experts_at_once() -> int:
    """For rearranging Marlin's scales, where each call waits for the GPU four times."""
    return 32 if FEATURE.is_on else 1


class Loader(DefaultModelLoader):
    # While a model loads: the tensors that are left to vLLM, and the parameters that kiln has filled.
    _rest: dict[str, Tensor] | None = None
    _filled: frozenset[str] = frozenset()

    def load_weights(self, model: Any, model_config: Any) -> None:
        began = time.perf_counter()
        is_usable = FEATURE.is_on and FEATURE.suits(self._objection(model))
        stored = self._stored(model, model_config) if is_usable else {}
        stacks = dict(_stacks(model, stored)) if stored else {}
        if is_usable and FEATURE.suits(None if stacks else "the experts' tensors are not as it reads them"):
            self.counter_before_loading_weights = began
            expert_reader.fill(list(stacks.values()))
            taken = {name for stack in stacks.values() for name in stack.tensors}
            FEATURE.report_active(f"it read {len(taken)} of {len(stored)} tensors")
            self._rest = {name: tensor for name, tensor in stored.items() if name not in taken}
            self._filled = frozenset(stacks)
        try:
            super().load_weights(model, model_config)
        finally:
            self._rest, self._filled = None, frozenset()

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return super().get_all_weights(model_config, model) if self._rest is None else _tensors(self._rest)

    def track_weights_loading(self, model: Any, loaded_weights: set[str] | None, **options: Any) -> None:
        names = None if loaded_weights is None else loaded_weights | self._filled
        super().track_weights_loading(model, names, **options)

    def _objection(self, model: Any) -> str | None:
        asked = self.load_config
        if not type(getattr(model, "model", None)).__module__.startswith("vllm.models.deepseek_v32."):
            return "the model is not GLM-5.2"
        if not any(map(_is_plain, model.modules())):
            return "the experts are not NVFP4 or BF16, with an equal slice for each rank"
        if (
            asked.safetensors_load_strategy
            or asked.model_loader_extra_config
            or asked.shuffle_safetensors_files
        ):
            return "a flag asks for another way of reading the files"
        return None

    def _stored(self, model: Any, model_config: Any) -> dict[str, Tensor]:
        """The tensors that the model may use."""
        _, files, are_safetensors, _ = self._prepare_weights(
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
    if not isinstance(layer, RoutedExperts) or type(layer).weight_loader is not RoutedExperts.weight_loader:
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
