"""For a feature that adjusts GLM-5.2's layers once vLLM has built them, and before their weights load."""

from collections.abc import Callable
from typing import Any

from kiln_vllm.upstream import DeepseekV32ForCausalLM, DeepseekV32MTP


def target_and_draft(adjust: Callable[[Any, Any], None]) -> tuple[type, type]:
    """Subclasses of the two models, for a manifest's `extends`. Each calls `adjust(model, vllm_config)`."""

    def subclass(base: Any) -> type:
        class Adjusted(base):
            def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
                super().__init__(vllm_config=vllm_config, prefix=prefix)
                if self.config.model_type == "glm_moe_dsa":  # DeepSeek's draft is of the same class
                    adjust(self, vllm_config)

        return Adjusted

    return subclass(DeepseekV32ForCausalLM), subclass(DeepseekV32MTP)
