"""Read a pruned GLM's count of experts from the key that its pruning changed."""

from typing import Any

from kiln_vllm.plugin.feature import logger
from kiln_vllm.upstream import HFConfigParser


class ConfigParser(HFConfigParser):
    def parse(self, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any]:
        stored, config = super().parse(*args, **kwargs)
        routed, stale = stored.get("n_routed_experts"), stored.get("num_experts")
        if stored.get("model_type") == "glm_moe_dsa" and None not in (routed, stale) and routed != stale:
            logger.warning_once(
                "The config has n_routed_experts=%d and num_experts=%d; using %d.", routed, stale, routed
            )
            # Both, because vLLM itself reads `num_experts` first.
            config.n_routed_experts = config.num_experts = routed
        return stored, config
