"""The host-cache arm: vLLM's engine, scheduler and connector, on four ranks with GLM's own kinds of cache."""

import os
import random
import re
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.kv_offload.cpu import shared_offload_region
from vllm.v1.kv_offload.cpu.platforms import cuda

from tests.vllm.support import stamping_engine, stamping_ranks
from tests.vllm.support.glm_in_vllm import engine_config

LAYERS, BLOCK, RANKS = 8, 64, 4
# Three histories of six blocks, where the GPUs hold twelve.
AGENTS, HISTORY, RESULT, REPLY, GPU_BLOCKS = 3, 6 * BLOCK, 20, 12, 12
SMALL = "--max-model-len=640"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stamping_engine.describe(tmp_path_factory.mktemp("glm"), LAYERS)


@pytest.fixture
def start(model, monkeypatch, tmp_path):
    stamping_ranks.stand_in_for_cuda(monkeypatch, tmp_path, RANKS)
    return lambda arm, *flags: stamping_engine.start(model, arm, GPU_BLOCKS, SMALL, *flags)


def converse(engine, together=False):
    """Each agent takes three turns. Counts the later turns' tokens, and the hits that vLLM reports."""
    draw = random.Random(0)
    histories = [draw.choices(range(1000), k=HISTORY) for _ in range(AGENTS)]
    counted = Counter()
    for turn in range(3):
        for group in [range(AGENTS)] if together else [[agent] for agent in range(AGENTS)]:
            for agent in group:
                stamping_engine.ask(engine, f"{turn}-{agent}", histories[agent], REPLY)
                counted["asked"] += len(histories[agent]) if turn else 0
            while engine.scheduler.has_requests() or engine.batch_queue:
                for outputs in (engine.step_fn()[0] or {}).values():
                    for output in outputs.outputs:
                        histories[int(output.request_id[-1])] += output.new_token_ids
                    if stats := outputs.scheduler_stats:
                        counted["from the GPU"] += stats.prefix_cache_stats.hits
                        counted["from the host"] += getattr(stats.connector_prefix_cache_stats, "hits", 0)
        for history in histories:
            history += draw.choices(range(1000), k=RESULT)
    return counted


def test_the_arm_keeps_the_profiles_backend_graphs_and_scheduling(model):
    ours, control = (engine_config(model.folder, arm=arm) for arm in ("host-cache", "control"))
    assert ours.kv_transfer_config.kv_connector == "OffloadingConnector"
    assert ours.compilation_config.cudagraph_mode == control.compilation_config.cudagraph_mode
    assert ours.attention_config.backend.name == "FLASH_ATTN_MLA_SPARSE"
    assert ours.scheduler_config.async_scheduling


def test_the_layers_include_shared_indexers_and_the_draft(model):
    indexers = [int(re.search(r"\d+", name)[0]) for name in model.layers if "indexer" in name]
    assert (indexers, len(model.layers)) == ([0, 1, 2, 6, LAYERS], LAYERS + 1 + 5)
    assert sum(layer.is_draft for layer in model.layers.values()) == 2


def test_control_computes_evicted_histories_again(start):
    engine, ranks = start("control")
    counted = converse(engine)
    assert counted["from the GPU"] + counted["from the host"] < 0.2 * counted["asked"]
    assert ranks.wrong == 0


@pytest.mark.parametrize("together", [False, True])
def test_evicted_histories_come_back_whole_to_every_rank(start, together):
    engine, ranks = start("host-cache", "--kv-offloading-size=0.03")
    counted = converse(engine, together)
    assert counted["from the host"] > 0.7 * counted["asked"]
    assert counted["from the GPU"] + counted["from the host"] == ranks.cached
    assert ranks.wrong == 0


def test_they_do_so_from_several_files_as_a_cache_of_2_gib_or_more_has(start, monkeypatch):
    monkeypatch.setattr(shared_offload_region, "_MIN_SEGMENT_BYTES", 1 << 22)
    with mock.patch("os.memfd_create", wraps=os.memfd_create) as reserve:
        engine, ranks = start("host-cache", "--kv-offloading-size=0.03")
    counted = converse(engine)
    assert reserve.call_count == RANKS
    assert counted["from the host"] > 0.7 * counted["asked"]
    assert ranks.wrong == 0


def test_a_copy_that_left_out_the_indexers_would_be_seen(start, monkeypatch):
    def only_large(sources, targets, sizes, **_):
        kept = sizes == sizes.max()
        whole(sources[kept], targets[kept], sizes[kept])

    whole = cuda.ops.swap_blocks_batch
    monkeypatch.setattr(cuda.ops, "swap_blocks_batch", only_large)
    engine, ranks = start("host-cache", "--kv-offloading-size=0.03")
    converse(engine)
    assert ranks.wrong > 0


def test_the_host_holds_one_copy_for_all_ranks_and_leaves_no_file(start, tmp_path):
    _, ranks = start("host-cache", "--kv-offloading-size=0.03")
    assert ranks.block_bytes == BLOCK * ((LAYERS + 1) * 576 * 2 + 5 * 132)
    held = ranks.connectors[0].kv_connector.connector_worker.spec.num_chunks
    assert held == int(0.03 * 2**30 / ranks.block_bytes)
    assert list(tmp_path.iterdir()) == []


def test_too_little_shared_memory_is_named(start):
    with (
        mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=16 << 30)),
        pytest.raises(RuntimeError, match=r"Insufficient space .* 13107\d MiB required, 16384 MiB free"),
    ):
        start("host-cache")
