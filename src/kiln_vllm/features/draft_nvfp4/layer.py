"""Give the MTP layer's experts the method that quantizes them."""

from typing import Any

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import (
    RoutedExperts,
    UnquantizedFusedMoEMethod,
    extract_layer_index,
    get_current_vllm_config,
)

FEATURE = feature_of(__name__)


class Layer(RoutedExperts):
    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        chosen, config = (
            super()._get_quant_method(prefix, quant_config, moe_config),
            get_current_vllm_config(),
        )
        if (
            FEATURE.can_run(config)
            and extract_layer_index(prefix) >= config.model_config.hf_text_config.num_hidden_layers
            and FEATURE.suits(_objection(chosen, moe_config.moe_backend))
        ):
            # vLLM's quantizers take a second to import, which the API server need not spend.
            from kiln_vllm.features.draft_nvfp4.quantize import MarlinNvfp4Method

            return MarlinNvfp4Method(moe_config)
        return chosen


def _objection(method: Any, backend: str) -> str | None:
    if not isinstance(method, UnquantizedFusedMoEMethod):
        return "the draft's experts are quantized already"
    return None if backend == "marlin" else f"the draft's MoE backend is {backend}, not marlin"
