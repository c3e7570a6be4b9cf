"""Route a layer that has one group of experts, sigmoid scores and a bias with vLLM's ungrouped kernel.

That kernel keeps each score beside its biased copy, and chooses as the model does: by their float32 sum.
"""

from typing import Any

import torch

from kiln_vllm.upstream import GroupedTopKRouter, MoERunner, RoutedExperts, vllm_topk_sigmoid


def _is_affected(groups: int | None, scoring: str | None, bias: torch.Tensor | None) -> bool:
    return groups == 1 and scoring == "sigmoid" and bias is not None


class Router(GroupedTopKRouter):
    def __init__(self, replaced: GroupedTopKRouter) -> None:
        self.__dict__ = dict(vars(replaced))

    def _compute_routing(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shape = len(router_logits), self.top_k
        weights = router_logits.new_empty(shape, dtype=torch.float32)
        ids, unused = (router_logits.new_empty(shape, dtype=torch.int32) for _ in range(2))
        bias = self.e_score_correction_bias.data.float()
        vllm_topk_sigmoid(
            weights, ids, unused, router_logits, self.renormalize, bias, self.routed_scaling_factor
        )
        return weights, ids


class Runner(MoERunner):
    router: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        router = self.router
        if type(router) is GroupedTopKRouter and _is_affected(
            router.num_expert_group, router.scoring_func, router.e_score_correction_bias
        ):
            self.router = Router(router)


class Experts(RoutedExperts):
    """On a B200 vLLM would choose a monolithic kernel, which takes the logits and routes by itself."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if _is_affected(self.num_expert_group, self.scoring_func, self.e_score_correction_bias):
            moe_config.require_decomposed_backend = True
        return super()._get_quant_method(prefix, quant_config, moe_config)
