"""vLLM's DeepseekV2MoE, with its router and shared expert folded into the routed experts' kernels."""

from typing import Any

import torch

from kiln_kernels import fused, moe
from kiln_kernels.fused import products
from kiln_vllm.features.decode_moe.experts import DECODE, Sm90Experts
from kiln_vllm.features.fused_decode.parts import is_small_step, leave_to_vllm, on_decode_gemm
from kiln_vllm.upstream import (
    DeepseekV2MoE,
    GroupedTopKRouter,
    current_workspace_manager,
    get_moe_padding_mask,
)

NAME = "router and shared expert"


def objection(layer: Any) -> str | None:
    router, shared, gate = layer.experts.router, layer.shared_experts, layer.gate
    if not (
        isinstance(router, GroupedTopKRouter)
        and (router.num_expert_group, router.scoring_func, router.renormalize) == (1, "sigmoid", True)
        and router.e_score_correction_bias is not None
        and gate.decode_gemm is not None
        and gate.out_dtype == torch.float32
        and layer.experts.routed_scaling_factor == 1
    ):
        return "the router is not GLM-5.2's, on the decode GEMM"
    if shared is None or not on_decode_gemm(shared.gate_up_proj, shared.down_proj):
        return "the shared expert does not run on the decode GEMM"
    widths = {shared.down_proj.weight.shape[1], layer.experts.moe_config.intermediate_size_per_partition}
    if widths != {fused.WIDTH}:
        return f"a rank's experts are not {fused.WIDTH} wide"
    if not DECODE.is_on:
        return f"{DECODE.switch} is off"
    return None


class MoE(DeepseekV2MoE):
    is_fused = False

    def forward(self, hidden_states: torch.Tensor, **options: Any) -> torch.Tensor:
        result = _fused(self, hidden_states) if self.is_fused and not options else None
        return super().forward(hidden_states, **options) if result is None else result


def _fused(layer: MoE, hidden_states: torch.Tensor) -> torch.Tensor | None:
    """This rank's part of the sum, or None for a step that vLLM's own code must take."""
    if not is_small_step(hidden_states):
        return None
    runner, shared, tokens = layer.experts, layer.shared_experts, len(hidden_states)
    router, routed = runner.router, runner.routed_experts
    # vLLM picks the experts' kernel only once the weights are loaded.
    kernel = getattr(routed.quant_method.moe_kernel, "fused_experts", None)
    if not isinstance(kernel, Sm90Experts) or tokens not in kernel.decode_tokens:
        leave_to_vllm(NAME, "the routed experts do not run on kiln's NVFP4 kernel")
        return None
    if runner.moe_config.tp_size > 1 and not runner.moe_config.skip_final_all_reduce:
        leave_to_vllm(NAME, "the layer sums over the ranks itself")
        return None

    weights = shared.gate_up_proj.weight, layer.gate.weight
    projected = products.stacked(products.SHARED_UP_AND_ROUTER, hidden_states, *weights, torch.float32)
    ids, route_weights, activations = fused.route(
        projected, router.e_score_correction_bias, router.routed_scaling_factor, get_moe_padding_mask(tokens)
    )
    size = moe.workspace_bytes(tokens, fused.TOP_K, fused.HIDDEN, fused.WIDTH)
    [workspace] = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
    return moe.experts(
        hidden_states,
        ids,
        route_weights,
        moe.Projection(routed.w13_weight, kernel.w1_scale, kernel.g1_alphas),
        moe.Projection(routed.w2_weight, kernel.w2_scale, kernel.g2_alphas),
        workspace=workspace,
        shared=moe.SharedExpert(activations, shared.down_proj.weight),
    )
