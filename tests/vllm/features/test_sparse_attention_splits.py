"""test_fast_start.py sends such steps to four ranks, with the memory that vLLM keeps free."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.mla import flashattn_mla_sparse as backend

AUTOMATIC = 0


@pytest.mark.patch("sparse-attention-unsplit")
def test_only_steps_as_small_as_decoding_may_split_their_keys(monkeypatch):
    monkeypatch.setattr(backend, "flash_attn_varlen_func", lambda num_splits=AUTOMATIC, **_: num_splits)
    layer = SimpleNamespace(
        kv_lora_rank=512, qk_rope_head_dim=64, scale=1, cu_seqlens_q_buffer=torch.arange(1000)
    )

    def splits(tokens):
        tensors = torch.empty(tokens, 64, 576), torch.empty(2, 64, 576), torch.empty(tokens, 2048), None
        attend = backend.FlashAttnMLASparseImpl._forward_mqa_kernel
        return attend(layer, *tensors, layer=None, block_size=64, is_decode=False)[0]

    assert [splits(tokens) for tokens in (40, 256, 257, 992)] == [AUTOMATIC, AUTOMATIC, 1, 1]
