"""vLLM's FLASH_ATTN_MLA_SPARSE backend, with decode steps and prompts sent to kiln's kernel."""

from typing import Any

import torch

from kiln_kernels import attention
from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import (
    FlashAttnMLASparseBackend,
    FlashAttnMLASparseImpl,
    flat_kv_row_view,
    get_current_vllm_config,
)

FEATURE = feature_of(__name__)

HEADS = (16, 8)  # GLM-5.2 on one of four or eight GPUs


class Sm90SparseImpl(FlashAttnMLASparseImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_ours = FEATURE.can_run(get_current_vllm_config()) and FEATURE.suits(self._objection())
        if self.is_ours:
            FEATURE.report_active(f"for {self.num_heads} heads")

    def _objection(self) -> str | None:
        """Why this layer can never use the kernel."""
        if self.kv_cache_dtype not in ("auto", "bfloat16"):
            return f"the KV cache is {self.kv_cache_dtype}, not bfloat16"
        if self.num_heads not in HEADS:
            return f"a rank has {self.num_heads} heads, not 16 or 8"
        if (self.kv_lora_rank, self.qk_rope_head_dim) != (attention.LATENT, attention.ROPE):
            return f"a cached row is {self.kv_lora_rank} + {self.qk_rope_head_dim} wide, not 512 + 64"
        if (selected := self.topk_indices_buffer.shape[1]) > attention.MAX_SELECTED:
            return f"a token selects {selected} rows, more than {attention.MAX_SELECTED}"
        return None

    def _forward_mqa_kernel(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_cache: torch.Tensor,
        topk_indices: torch.Tensor,
        valid_counts: torch.Tensor,
        **call: Any,
    ) -> Any:
        latent, rope = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], dim=-1)
        # ShardQ gives a rank every head of some tokens, which fills FlashAttention's tile.
        if self.is_ours and 1 <= len(latent) <= attention.MAX_TOKENS and latent.shape[1] in HEADS:
            rows, _ = flat_kv_row_view(kv_cache, call["block_size"])
            return attention.sparse_decode(latent, rope, rows, topk_indices, valid_counts, self.scale), None
        return super()._forward_mqa_kernel(q, kv_cache, topk_indices, valid_counts, **call)

    def project_values(self, latent: torch.Tensor, weights: torch.Tensor, *, out: torch.Tensor) -> None:
        """In place of the `torch.bmm` that follows attention."""
        suits = (
            self.is_ours
            and 1 <= latent.shape[1] <= attention.MAX_VALUE_TOKENS
            and weights.shape[2] == attention.VALUE
            and weights.stride(1) == 1
        )
        (attention.project_values if suits else torch.bmm)(latent, weights, out=out)


class Backend(FlashAttnMLASparseBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return Sm90SparseImpl if FEATURE.is_on else FlashAttnMLASparseImpl
