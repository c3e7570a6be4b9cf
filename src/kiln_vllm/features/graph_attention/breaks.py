"""Keep attention inside the graph of a step that holds a short prompt, and break only for the indexer.

Every token then attends as a decoding one does, to the rows that its indexer chose. That reads only buffers
whose addresses never change, and a row of padding has chosen none. The indexer cannot follow: the size of
its logits is the context's. Three layers in four have no indexer, and so no break.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import (
    BreakableCUDAGraphCapture,
    DeepseekV32Attention,
    extract_layer_index,
    get_forward_context,
    in_piecewise_cudagraph,
)

FEATURE = feature_of(__name__)
BACKEND = "FLASH_ATTN_MLA_SPARSE"


@contextmanager
def _without_dense_attention(layer: Any) -> Iterator[None]:
    """vLLM would attend densely to a prompt of under 2,048 tokens, and then skip the indexer."""
    metadata = get_forward_context().attn_metadata[layer.layer_name]
    kept = metadata.prefill, layer._dense_mha_metadata_layer_name
    metadata.prefill, layer._dense_mha_metadata_layer_name = None, ""
    try:
        yield
    finally:
        metadata.prefill, layer._dense_mha_metadata_layer_name = kept


class Attention(DeepseekV32Attention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, backend = self._vllm_config, self.get_attn_backend().get_name()
        self.may_stay_in_graph = (
            FEATURE.can_run(config)
            and FEATURE.suits(None if backend == BACKEND else f"the attention backend is {backend}")
            # The draft is captured with buffers of its own, and replayed with the target's.
            and extract_layer_index(self.layer_name) < config.model_config.hf_text_config.num_hidden_layers
        )

    def _stays_in_graph(self, tokens: int) -> bool:
        if not (
            self.may_stay_in_graph and BreakableCUDAGraphCapture.is_active() and in_piecewise_cudagraph()
        ):
            return False
        # ShardQ deals out a step's tokens anew each time.
        least = self._vllm_config.attention_config.sparse_mla_shard_q_min_tokens
        return not (self.use_shardq and tokens >= least)

    def _sparse_indexer_and_attn(self, positions: torch.Tensor, *args: Any) -> None:
        if not self._stays_in_graph(len(positions)):
            super()._sparse_indexer_and_attn(positions, *args)
            return
        FEATURE.report_active("graphs for prompts break only at the indexers")
        # vLLM's method, less the decorator that breaks the graph. The indexer has a break of its own.
        with _without_dense_attention(self):
            DeepseekV32Attention._sparse_indexer_and_attn.__wrapped__(self, positions, *args)
