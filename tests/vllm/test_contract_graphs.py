"""The CUDA graphs that upstream plans for the profile."""

from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.utils import AttentionGroup

from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config

META = torch.device("meta")


@pytest.fixture
def config(tmp_path):
    config = engine_config(write_config(tmp_path, num_hidden_layers=4), "-tp=1")
    with cpu_rank(config):
        yield config


def test_one_to_ten_requests_each_have_a_graph_of_their_own_size(config, monkeypatch):
    monkeypatch.setattr(type(current_platform), "get_global_graph_pool", lambda self: None)
    step = config.uniform_decode_query_len
    manager = CudaGraphManager(config, META, config.compilation_config.cudagraph_mode, {step: 64})
    manager._graphs_captured = True
    graphs = [manager.dispatch(requests, requests * step, step, 0) for requests in range(1, 11)]
    assert [graph.num_tokens for graph in graphs] == [4, 8, 12, 16, 20, 24, 28, 32, 36, 40]
    assert {graph.cg_mode for graph in graphs} == {CUDAGraphMode.FULL}
    assert set(graphs) <= set(manager._capture_descs[CUDAGraphMode.FULL])


def test_the_draft_steps_are_captured_as_one_graph_on_our_attention_backend(config):
    attention = build(config, draft=True).model.layers["4"].mtp_block.self_attn
    groups = []
    for layer, name in (
        (attention, attention.layer_name),
        (attention.indexer.k_cache, attention.indexer.k_cache.prefix),
    ):
        group = AttentionGroup(layer.get_attn_backend(), [name], layer.get_kv_cache_config(config).spec, 0)
        blocks = mock.Mock(max_num_blocks_per_req=lambda config: 64)
        group.create_metadata_builders(config, META, kv_cache_group=blocks)
        groups.append(group)
    assert [group.backend.get_name() for group in groups] == ["FLASH_ATTN_MLA_SPARSE", "DEEPSEEK_V32_INDEXER"]

    speculator = mock.MagicMock(attn_groups=[groups], num_speculative_steps=3)
    speculator.__class__ = AutoRegressiveSpeculator  # for super()
    speculator.vllm_config = config
    speculator.supports_decode_metadata_update = False
    speculator._prefill_capture_inputs.return_value = None, None
    AutoRegressiveSpeculator._configure_decode_metadata_update(speculator)
    AutoRegressiveSpeculator.capture(speculator)
    captured = speculator.decode_cudagraph_manager.capture.call_args.args[0]
    assert captured is speculator._fused_multi_step_decode
