"""vLLM's Marlin experts, with batches sent to kiln's kernels, which read the same weights."""

import math
from typing import Any

import torch

from kiln_kernels import moe
from kiln_vllm.plugin.feature import Feature, feature_of, installed
from kiln_vllm.upstream import ApplyMoEActivationConfig, MarlinExperts, MoEActivation

DECODE = feature_of(__name__)
# An arm may have the decode kernel alone.
PREFILL = installed().get("prefill-moe")

# GLM-5.2's experts, pruned or whole, on one of four or eight GPUs: the layers that were measured.
HIDDEN, TOP_K, EXPERT_COUNTS, WIDTHS = 6144, 8, (168, 256), (512, 256)

Shape = tuple[int, ...]


def switched_on() -> list[Feature]:
    return [feature for feature in (DECODE, PREFILL) if feature and feature.is_on]


class Sm90Experts(MarlinExperts):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.decode_tokens = self.prefill_tokens = range(0)
        for feature in switched_on():
            # The manifests' needs are of the GPU alone, and vLLM gives this class no configuration.
            if feature.suits(self._objection()) and feature.can_run(None):
                if feature is DECODE:
                    tokens = self.decode_tokens = range(1, moe.MAX_TOKENS + 1)
                else:
                    tokens = self.prefill_tokens = range(moe.MAX_TOKENS + 1, moe.MAX_PREFILL_TOKENS + 1)
                feature.report_active(f"{tokens[0]} to {tokens[-1]} tokens")

    def _objection(self) -> str | None:
        """Why this layer can never use the kernels."""
        layer = self.moe_config
        count, top_k = layer.num_experts, layer.experts_per_token
        hidden, width = layer.hidden_dim, layer.intermediate_size_per_partition
        if (hidden, top_k) != (HIDDEN, TOP_K) or count not in EXPERT_COUNTS or width not in WIDTHS:
            return f"the top {top_k} of {count} experts of {hidden} x {width} is not GLM-5.2 at TP4 or TP8"
        if layer.in_dtype != torch.bfloat16:
            return f"activations are {layer.in_dtype}, not bfloat16"
        if layer.moe_parallel_config.use_ep:
            return "expert parallelism is on"
        if layer.is_lora_enabled:
            return "LoRA is on"
        plain = (
            layer.activation == MoEActivation.SILU and self.activation_config == ApplyMoEActivationConfig()
        )
        if not plain or layer.has_bias:
            return "the experts are not plain SwiGLU without biases"
        return None

    def workspace_shapes(
        self, tokens: int, width: int, hidden: int, top_k: int, *args: Any, **kwargs: Any
    ) -> tuple[Shape, Shape, Shape]:
        """Marlin's own from 1,024 tokens. Below that, decode may ask for more of the second buffer."""
        first, second, output = super().workspace_shapes(tokens, width, hidden, top_k, *args, **kwargs)
        # vLLM sizes the buffer once, by its largest batch, so no batch may ask for less than a smaller one.
        if served := min(tokens, len(self.decode_tokens)):
            needed = moe.workspace_bytes(served, top_k, hidden, width) // torch.bfloat16.itemsize
            second = (max(math.prod(second), needed),)
        return first, second, output

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **call: Any,
    ) -> None:
        tokens = len(hidden_states)
        if not (
            (tokens in self.decode_tokens or tokens in self.prefill_tokens)
            and topk_ids.dtype == torch.int32
            and call["expert_map"] is None
            and not call["apply_router_weight_on_input"]
            and self.post_gemm2_hook is None
        ):
            super().apply(output, hidden_states, w1, w2, topk_weights, topk_ids, **call)
            return
        operands = (
            hidden_states,
            topk_ids.contiguous(),
            topk_weights.contiguous(),
            moe.Projection(w1, self.w1_scale, self.g1_alphas),
            moe.Projection(w2, self.w2_scale, self.g2_alphas),
        )
        second = call["workspace2"].view(torch.uint8)
        if tokens in self.decode_tokens:
            moe.experts(*operands, out=output, workspace=second)
        else:
            # vLLM puts the output at the start of the first buffer.
            rest_of_first = call["workspace13"].view(-1)[output.numel() :].view(torch.uint8)
            moe.prefill(*operands, out=output, workspace=rest_of_first, products=second)
