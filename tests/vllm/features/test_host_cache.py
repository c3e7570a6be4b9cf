"""The host cache and the history store: vLLM's engine, scheduler and connector, on four ranks' caches."""

import multiprocessing
import os
import random
import re
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.kv_offload.cpu import shared_offload_region
from vllm.v1.kv_offload.cpu.platforms import cuda

from kiln.formats import flags
from kiln_vllm.entrypoint import head_start, host_cache, host_memory, memory_files
from kiln_vllm.facts import Facts
from kiln_vllm.features.host_cache import client, copies, scheduler, tier
from kiln_vllm.histories import settings, store, writer
from tests.vllm.support import stamping_engine, stamping_ranks
from tests.vllm.support.glm_in_vllm import PROFILES, engine_config

LAYERS, BLOCK, RANKS = 8, 64, 4
CHUNK = host_cache.BLOCKS_PER_CHUNK * BLOCK
# Three histories of six chunks, where the GPUs hold twelve. A turn adds over a block, but no chunk.
AGENTS, HISTORY, RESULT, REPLY, GPU_BLOCKS = 3, 6 * CHUNK, 80, 12, 12 * CHUNK // BLOCK
SMALL = f"--max-model-len={10 * CHUNK}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stamping_engine.describe(tmp_path_factory.mktemp("glm"), LAYERS)


@pytest.fixture
def start(model, monkeypatch, tmp_path):
    stamping_ranks.stand_in_for_cuda(monkeypatch, tmp_path, RANKS)
    return lambda arm, *flags: stamping_engine.start(model, arm, GPU_BLOCKS, SMALL, *flags)


@pytest.fixture
def serve(model, start, monkeypatch, tmp_path_factory):
    """Starts the default arm as its entry point would. Each start first stops the server before it."""
    monkeypatch.setattr(settings, "ROOT", tmp_path_factory.mktemp("cache") / "histories")
    monkeypatch.setattr(store, "spare_bytes", lambda root: 1 << 40)
    monkeypatch.setattr(writer, "STOP_SECONDS", 600)
    monkeypatch.setattr(tier, "_GRACE_SECONDS", 600)
    running = []

    def stop():
        for engine in running:
            engine.scheduler.shutdown()
            for each in engine.vllm_config.kv_transfer_config.kv_connector_extra_config["descriptors"]:
                os.close(each)
        running.clear()

    def serve(*words, size=0.12, image_id="one", meanwhile=lambda arranged: None):
        stop()
        profile = PROFILES["default"]
        image = Facts(image_id, "default", profile["args"], profile["env"], features=[{"name": "host-cache"}])
        given = [str(model.folder), *words, *([f"--kv-offloading-size={size}"] if size else [])]
        asked = flags.effective(image.args, given)
        arranged, _ = host_cache.arrange(image, asked, image.env | {"HF_HUB_OFFLINE": "1"})
        meanwhile(arranged)
        engine, ranks = start("default", *arranged.words(), SMALL)
        running.append(engine)
        return engine, ranks

    serve.stop = stop
    yield serve
    stop()


@pytest.fixture
def quick_copies(monkeypatch):
    """Each ends within its step, so that steps can be counted."""
    submit = copies.Stream.submit
    monkeypatch.setattr(copies.Stream, "submit", lambda own, *args: submit(own, *args) or own.synchronize())


def before_copies(monkeypatch, loads=lambda: None, stores=lambda: None):
    def copy(*addresses, is_src_access_order_any):
        (loads if is_src_access_order_any else stores)()
        whole(*addresses)

    whole = cuda.ops.swap_blocks_batch
    monkeypatch.setattr(cuda.ops, "swap_blocks_batch", copy)


def finish(engine):
    while engine.scheduler.has_requests() or engine.batch_queue:
        engine.step_fn()


def converse(engine, together=False, turns=3, salt=None):
    """The agents take their turns. Counts the later turns' tokens, and the hits that vLLM reports."""
    draw = random.Random(0)
    histories = [draw.choices(range(1000), k=HISTORY) for _ in range(AGENTS)]
    counted = Counter()
    for turn in range(turns):
        for group in [range(AGENTS)] if together else [[agent] for agent in range(AGENTS)]:
            for agent in group:
                stamping_engine.ask(engine, f"{turn}-{agent}", histories[agent], REPLY, salt)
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
    counted = converse(engine, turns=2)
    assert counted["from the GPU"] + counted["from the host"] < 0.2 * counted["asked"]
    assert ranks.wrong == 0


def test_vllms_own_host_cache_serves_that_arm(start):
    engine, ranks = start("host-cache", "--kv-offloading-size=0.12")
    counted = converse(engine, turns=2)
    assert counted["from the host"] > 0.7 * counted["asked"]
    assert ranks.wrong == 0


@pytest.mark.patch("host-cache-full")
def test_a_history_that_is_larger_than_the_cache_is_not_offered_at_every_later_step(serve):
    engine, _ = serve(size=0.008)
    stamping_engine.ask(engine, "large", range(HISTORY + 3 * CHUNK), 1)
    stamping_engine.ask(engine, "later", range(3), 3 * REPLY)
    finish(engine)
    assert not engine.scheduler.connector.connector_scheduler._draining_req_ids


@pytest.mark.patch("graph-steps")
@pytest.mark.usefixtures("quick_copies")
def test_a_request_with_no_room_is_seldom_looked_up_and_starts_as_soon_as_it_would_have(serve, monkeypatch):
    def wait_for_room():
        engine, ranks = serve(image_id=str(scheduler.MOST_STEPS))
        connector, steps = engine.scheduler.connector, 0
        connector.get_num_new_matched_tokens = looks = mock.Mock(wraps=connector.get_num_new_matched_tokens)
        stamping_engine.ask(engine, "first", range(8 * CHUNK), 300)
        stamping_engine.ask(engine, "second", range(1, 5 * CHUNK), 1)
        while "second" in engine.scheduler.requests:
            engine.step_fn()
            steps += 1
        assert ranks.wrong == 0
        return steps, looks.call_count

    steps, looks = wait_for_room()
    monkeypatch.setattr(scheduler, "MOST_STEPS", 0)
    vllms_steps, vllms_looks = wait_for_room()
    assert steps == vllms_steps > 64
    assert looks < 0.1 * vllms_looks


@pytest.mark.parametrize(("chunks", "copied"), [(8, 1), (14, 2)])
def test_only_a_cache_larger_than_the_gpus_gets_a_history_again(serve, monkeypatch, chunks, copied):
    engine, ranks = serve(size=(chunks + 0.5) * CHUNK * ((LAYERS + 1) * 576 * 2 + 5 * 132) / 2**30)
    cache = engine.scheduler.connector.connector_scheduler.manager.primary_tier
    monkeypatch.setattr(cache, "_allocate_chunks", taken := mock.Mock(wraps=cache._allocate_chunks))
    for turn in range(2):
        stamping_engine.ask(engine, str(turn), range(5 * CHUNK + 10 + turn), 2)
        finish(engine)
        cache.reset_cache()  # as other histories would, while this one stays on the GPUs
    assert sum(len(call.args[0]) for call in taken.call_args_list) // 5 == copied
    assert ranks.wrong == 0


def test_an_urgent_request_does_not_wait_behind_one_with_no_room(serve):
    engine, _ = serve("--scheduling-policy=priority")
    stamping_engine.ask(engine, "first", range(8 * CHUNK), 300)
    stamping_engine.ask(engine, "second", range(1, 5 * CHUNK), 1)
    for _ in range(4):
        engine.step_fn()
    stamping_engine.ask(engine, "urgent", range(2, 9), 9, priority=-1)
    engine.step_fn()
    assert [each.request_id for each in engine.scheduler.running] == ["first", "urgent"]


@pytest.mark.parametrize("together", [False, True])
def test_evicted_histories_come_back_whole_to_every_rank(serve, together):
    engine, ranks = serve()
    counted = converse(engine, together)
    assert counted["from the host"] > 0.7 * counted["asked"]
    assert counted["from the GPU"] + counted["from the host"] == ranks.cached
    assert ranks.wrong == 0


def test_other_requests_decode_while_a_history_is_copied_from_the_host(serve, monkeypatch):
    may_load = threading.Event()
    before_copies(monkeypatch, loads=lambda: may_load.wait(60))
    engine, ranks = serve()
    converse(engine, turns=1)
    stamping_engine.ask(engine, "evicted", random.Random(0).choices(range(1000), k=HISTORY), REPLY)
    stamping_engine.ask(engine, "new", [1, 2, 3], REPLY)
    while "new" in engine.scheduler.requests:
        engine.step_fn()
    assert "evicted" not in ranks.requests
    may_load.set()
    finish(engine)
    assert (ranks.cached, ranks.wrong) == (HISTORY - CHUNK, 0)


@pytest.mark.parametrize("waits", [True, False])
def test_a_step_waits_for_a_slow_copy_of_the_blocks_that_it_reuses(serve, monkeypatch, waits):
    def take_longer_than_two_prompts():
        is_reused.wait(1 if waits else 60)

    is_reused = threading.Event()
    before_copies(monkeypatch, stores=take_longer_than_two_prompts)
    if not waits:
        monkeypatch.setattr(copies.Stream, "make_compute_wait", lambda _: None)
    engine, ranks = serve()
    for name, first in (("early", 0), ("later", 1)):
        stamping_engine.ask(engine, name, range(first, 9 * CHUNK + 9), 1)
        while name not in ranks.requests or ranks.requests[name].computed < 9 * CHUNK:
            engine.step_fn()
    is_reused.set()
    finish(engine)
    stamping_engine.ask(engine, "again", range(9 * CHUNK + 9), 1)
    finish(engine)
    assert ranks.cached >= 8 * CHUNK and (ranks.wrong == 0) == waits


@pytest.mark.parametrize("direction", ["loads", "stores"])
def test_a_history_whose_copy_fails_is_computed_again(serve, monkeypatch, direction):
    before_copies(monkeypatch, **{direction: mock.Mock(side_effect=RuntimeError("the driver refused"))})
    monkeypatch.setattr(cuda, "_clear_pending_device_error", cleared := mock.Mock())
    engine, ranks = serve()
    converse(engine, turns=2)
    assert cleared.called and ranks.cached < HISTORY and ranks.wrong == 0


@pytest.mark.patch("host-cache-region")
def test_a_rank_maps_every_file_before_it_pins_them_and_leaves_their_bytes(monkeypatch, tmp_path):
    from vllm.v1.kv_offload.tiering.spec import SharedOffloadRegion

    def mapped_kib():
        parts = re.split(r"(?m)^(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())
        return sum(int(re.search(r"Rss: +(\d+)", each)[1]) for each in parts if str(tmp_path) in each)

    monkeypatch.setattr(shared_offload_region, "_MIN_SEGMENT_BYTES", 1 << 19)
    monkeypatch.setattr(shared_offload_region, "SHM_PATH", str(tmp_path))
    sizes = {"num_chunks": 16, "kv_bytes_per_chunk": 1 << 19, "cpu_page_size": 1 << 19, "num_segments": 8}
    scheduler = SharedOffloadRegion("engine", rank=None, populate=False, **sizes)
    assert mapped_kib() == 0
    rank = SharedOffloadRegion("engine", rank=0, populate_shard=(1, RANKS), **sizes)
    assert mapped_kib() == 8 << 10
    rank.base_tensor.fill_(7)
    rank.cleanup()
    assert scheduler.base_tensor.eq(7).all()
    scheduler.cleanup()


@pytest.mark.parametrize(("holds", "engine_runs"), [(True, False), (True, True), (False, False)])
def test_the_files_are_freed_by_their_holder_once_its_engine_has_ended(monkeypatch, holds, engine_runs):
    monkeypatch.setattr(client.AsyncLLM, "shutdown", lambda *_: None)
    os.ftruncate(descriptor := os.memfd_create("host cache"), 4096)
    extra = {"holder": os.getpid() if holds else os.getppid(), "descriptors": [descriptor]}
    server = object.__new__(client.Client)
    server.vllm_config = SimpleNamespace(kv_transfer_config=SimpleNamespace(kv_connector_extra_config=extra))
    (
        engine := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60 * engine_runs])
    ).start()
    engine.join(0 if engine_runs else 60)
    server.shutdown()
    engine.kill()
    extra.clear()  # or it would shut down again when it is collected
    assert os.fstat(descriptor).st_size == (0 if holds and not engine_runs else 4096)


def test_histories_come_back_from_all_the_files_that_a_large_cache_has(serve, monkeypatch):
    assert memory_files.FILES == shared_offload_region.REGION_SEGMENTS
    monkeypatch.setattr(shared_offload_region, "_MIN_SEGMENT_BYTES", 1 << 19)
    engine, ranks = serve(size=0.086)  # which is a chunk for each file
    counted = converse(engine, turns=2)
    descriptors = engine.vllm_config.kv_transfer_config.kv_connector_extra_config["descriptors"]
    assert sum(os.fstat(each).st_blocks > 0 for each in descriptors) == memory_files.FILES
    assert counted["from the host"] > 0.7 * counted["asked"]
    assert ranks.wrong == 0


@pytest.mark.parametrize("size", [0.086, 0.125])
def test_memory_that_was_taken_ahead_is_the_memory_that_vllm_maps(serve, monkeypatch, size):
    assert memory_files.LEAST_BYTES_IN_A_FILE == shared_offload_region._MIN_SEGMENT_BYTES
    monkeypatch.setattr(shared_offload_region, "_MIN_SEGMENT_BYTES", 1 << 25)
    monkeypatch.setattr(memory_files, "LEAST_BYTES_IN_A_FILE", 1 << 25)
    files, ahead = [], []

    def taken():
        return sum(path.stat().st_blocks for path in files) * 512

    def take(arranged):
        extra = arranged.get("kv-transfer-config")["kv_connector_extra_config"]
        files.extend(memory_files.paths(extra["holder"], extra["descriptors"]))
        head_start.take_memory(files, arranged.offloaded_bytes, 0, {})
        ahead.append(taken())

    engine, ranks = serve(size=size, meanwhile=take)
    assert 0.49 < ahead[0] / taken() < 1 and 0.95 < taken() / 2**30 / size <= 1
    assert converse(engine, turns=2)["from the host"] and ranks.wrong == 0


def test_a_copy_that_left_out_the_indexers_would_be_seen(serve, monkeypatch):
    def only_large(sources, targets, sizes, **_):
        kept = sizes == sizes.max()
        whole(sources[kept], targets[kept], sizes[kept])

    whole = cuda.ops.swap_blocks_batch
    monkeypatch.setattr(cuda.ops, "swap_blocks_batch", only_large)
    engine, ranks = serve()
    converse(engine, turns=2)
    assert ranks.wrong > 0


def test_the_host_holds_one_copy_for_all_ranks_and_none_in_shared_memory(serve, tmp_path):
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=0)):
        _, ranks = serve()
    assert ranks.block_bytes == BLOCK * ((LAYERS + 1) * 576 * 2 + 5 * 132)
    held = ranks.connectors[0].kv_connector.connector_worker.spec.num_chunks
    assert held == int(0.12 * 2**30 / ranks.block_bytes / host_cache.BLOCKS_PER_CHUNK)
    assert list(tmp_path.iterdir()) == []


def test_all_ranks_take_less_where_others_hold_the_memory(serve, monkeypatch):
    memory = {"MemTotal": 1 << 40, "MemAvailable": 192 << 20}
    monkeypatch.setattr(host_memory, "host_bytes", memory.get)
    monkeypatch.setattr(host_memory, "limit_bytes", lambda: None)
    engine, ranks = serve(size=None)
    held = {each.kv_connector.connector_worker.spec.num_chunks for each in ranks.connectors}
    assert held == {(128 << 20) // ranks.block_bytes // host_cache.BLOCKS_PER_CHUNK}
    assert converse(engine, turns=2)["from the host"] and ranks.wrong == 0


# Of a prompt's six chunks the last is computed again, since the draft's row depends on the next token.
STORED = AGENTS * (HISTORY - CHUNK)


def found(started, **options):
    """How many tokens of the agents' first prompts this server did not compute. All of them must be right."""
    engine, ranks = started
    converse(engine, together=True, turns=1, **options)
    assert ranks.wrong == 0
    return ranks.cached


def stored_files():
    """The latest history's first block comes first."""
    return sorted(settings.ROOT.glob("*/*"), key=lambda path: -path.stat().st_mtime_ns)


def test_a_rollback_finds_its_own_histories_and_nobody_finds_anothers(serve):
    assert found(serve()) == 0
    assert found(serve(image_id="two")) == 0
    assert found(serve(), salt="other") == 0
    assert found(serve("--port=9000", size=0.16)) == STORED


def test_other_weights_at_the_same_path_find_none(serve, model):
    weights = model.folder / "model.safetensors"
    weights.write_bytes(b"good")
    found(serve())
    assert found(serve(meanwhile=lambda _: weights.write_bytes(b"evil"))) == 0, "changed as they load"
    assert found(serve()) == 0


def test_a_store_that_is_damaged_missing_or_slow_costs_only_time(serve, monkeypatch):
    found(serve())
    serve.stop()
    third = stored_files()[2]
    third.write_bytes(b"\xff" + third.read_bytes()[1:])
    assert found(serve()) == STORED - 3 * CHUNK

    started = serve()
    assert third.exists()
    shutil.rmtree(settings.ROOT)
    assert found(started) == 0
    assert found(serve(size=0.02)) >= STORED // AGENTS, "through a host cache that holds only one history"

    monkeypatch.setattr(tier, "_GRACE_SECONDS", -60)
    assert found(serve()) == 0


def test_other_requests_decode_while_a_history_is_read(serve, monkeypatch):
    found(serve())
    may_read, read = threading.Event(), store.Store.read
    monkeypatch.setattr(store.Store, "read", lambda *args: may_read.wait(120) and read(*args))
    engine, ranks = serve()
    stamping_engine.ask(engine, "stored", random.Random(0).choices(range(1000), k=HISTORY), REPLY)
    stamping_engine.ask(engine, "new", [1, 2, 3], REPLY)
    while "new" in engine.scheduler.requests:
        engine.step_fn()
    assert list(ranks.requests) == ["new"]
    may_read.set()
    finish(engine)
    assert (ranks.cached, ranks.wrong) == (STORED // AGENTS, 0)


@pytest.mark.usefixtures("quick_copies")
def test_an_engine_with_nothing_to_run_waits_for_the_store_and_does_not_spin(serve, monkeypatch):
    found(serve())
    read = store.Store.read
    monkeypatch.setattr(store.Store, "read", lambda *args: time.sleep(1) or read(*args))
    monkeypatch.setattr(scheduler, "IDLE_SECONDS", 600)
    engine, ranks = serve()
    stamping_engine.ask(engine, "stored", random.Random(0).choices(range(1000), k=HISTORY), 1)
    steps = 0
    while "stored" in engine.scheduler.requests:
        engine.step_fn()
        steps += 1
    assert steps < 20
    assert (ranks.cached, ranks.wrong) == (STORED // AGENTS, 0)


def test_a_block_whose_memory_is_reused_while_it_is_written_is_seen_to_be(serve):
    engine, _ = serve(size=0.02)
    converse(engine, turns=1)
    manager = engine.scheduler.connector.scheduler.manager
    tests = [manager.secondary_tiers[0].find(key)[1] for key in manager.primary_tier._policy.chunks]
    assert tests and all(is_unchanged() for is_unchanged in tests)
    converse(engine, turns=1)  # which evicts those blocks, and then computes them again
    assert not any(is_unchanged() for is_unchanged in tests)
