"""Keep attention inside the graph of a step that holds a short prompt, and break only for the indexer.

Every token then attends as a decoding one does, to the rows that its indexer chose. That reads only buffers
whose addresses never change, and a row of padding has chosen none. The indexer cannot follow: the size of
its logits is the context's. Three layers in four have no indexer, and so no break.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture, eager_break_during_capture
from vllm.forward_context import get_forward_context, in_piecewise_cudagraph
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

from kiln_vllm import switches

logger = init_logger("vllm.kiln.prompt_attention")

SWITCH = "KILN_GRAPH_ATTENTION"
BACKEND = "FLASH_ATTN_MLA_SPARSE"


def _obstacle(layer: Any) -> str | None:
    if layer.use_pcp or layer.impl.dcp_world_size > 1:
        return "context parallelism is on"
    if layer.hisparse_cache is not None:
        return "HiSparse is on"
    return None


def _stays_in_graph(layer: Any, tokens: int) -> bool:
    if not (switches.is_on(SWITCH) and BreakableCUDAGraphCapture.is_active() and in_piecewise_cudagraph()):
        return False
    if (backend := layer.get_attn_backend().get_name()) != BACKEND:
        logger.warning_once("%s is for %s, and leaves %s as it is", SWITCH, BACKEND, backend)
        return False
    if obstacle := _obstacle(layer):
        logger.warning_once("%s is set, but falling back to a break at every layer: %s", SWITCH, obstacle)
        return False
    config = layer._vllm_config
    # The draft is captured with buffers of its own, and replayed with the target's.
    if extract_layer_index(layer.layer_name) >= config.model_config.hf_text_config.num_hidden_layers:
        return False
    # ShardQ deals out a step's tokens anew each time.
    return not (layer.use_shardq and tokens >= config.attention_config.sparse_mla_shard_q_min_tokens)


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


def break_during_capture(attend: Callable[..., None]) -> Callable[..., None]:
    """For the method that runs a layer's indexer and then its attention. The indexer has its own break."""
    from_python: Callable[..., None] = eager_break_during_capture(attend)

    @functools.wraps(attend)
    def either(layer: Any, positions: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if not _stays_in_graph(layer, len(positions)):
            from_python(layer, positions, *args, **kwargs)
            return
        logger.info_once("Graphs for prompts hold attention, and break only at the indexers")
        with _without_dense_attention(layer):
            attend(layer, positions, *args, **kwargs)

    return either
