"""vLLM's FLASH_ATTN_MLA_SPARSE backend, with small batches sent to kiln's kernel."""

import os
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseImpl
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

from kiln_kernels import _library, attention

# Under vLLM's name, or its logging set-up would drop these lines.
logger = init_logger("vllm.kiln_kernels.attention")

SWITCH = "KILN_SPARSE_DECODE"

# GLM-5.2 on one of four or eight GPUs, and the batches at which the kernel won every case.
HEADS, MAX_TOKENS = (16, 8), 64


class Sm90SparseImpl(FlashAttnMLASparseImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kiln_tokens = range(0)
        if obstacle := self._obstacle():
            logger.warning_once("%s is set, but falling back to FlashAttention: %s", SWITCH, obstacle)
            return
        self.kiln_tokens = range(1, MAX_TOKENS + 1)
        logger.info_once("Using kiln's SM90 sparse attention kernel for up to %d tokens", MAX_TOKENS)

    def _obstacle(self) -> str | None:
        """Why this layer can never use the kernel."""
        if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
            return "the GPU is not an H100 or H200"
        if self.num_heads not in HEADS:
            return f"a rank has {self.num_heads} heads, not 16 or 8"
        if (self.kv_lora_rank, self.qk_rope_head_dim) != (attention.LATENT, attention.ROPE):
            return f"a cached row is {self.kv_lora_rank} + {self.qk_rope_head_dim} wide, not 512 + 64"
        if (selected := self.topk_indices_buffer.shape[1]) > attention.MAX_SELECTED:
            return f"a token selects {selected} rows, more than {attention.MAX_SELECTED}"
        try:
            _library.load("attention")
        except _library.LibraryError as error:
            return str(error)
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
        if len(latent) in self.kiln_tokens and latent.shape[1] in HEADS:
            if latent.dtype == kv_cache.dtype == torch.bfloat16:
                rows, _ = flat_kv_row_view(kv_cache, call["block_size"])
                return attention.sparse_decode(
                    latent, rope, rows, topk_indices, valid_counts, self.scale
                ), None
            logger.warning_once(
                "%s is set, but falling back to FlashAttention: the queries or the cache are not bfloat16",
                SWITCH,
            )
        return super()._forward_mqa_kernel(q, kv_cache, topk_indices, valid_counts, **call)

    def project_values(self, latent: torch.Tensor, weights: torch.Tensor, *, out: torch.Tensor) -> None:
        """In place of the `torch.bmm` that follows attention."""
        suits = (
            latent.shape[1] in self.kiln_tokens
            and latent.dtype == torch.bfloat16
            and weights.shape[2] == attention.VALUE
            and weights.stride(1) == 1
        )
        (attention.project_values if suits else torch.bmm)(latent, weights, out=out)


def implementation() -> Any:
    """The class that the switch selects."""
    setting = os.environ.get(SWITCH, "0")
    if setting not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 0 or 1, not {setting!r}")
    return Sm90SparseImpl if setting == "1" else FlashAttnMLASparseImpl
