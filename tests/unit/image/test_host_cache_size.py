"""What the entry point chooses for the host cache, and what it tells vLLM."""

import json
import os
import resource
from dataclasses import replace

import pytest

from kiln.errors import KilnError, UsageError
from kiln.formats import flags
from kiln.formats.flag_names import NAMES
from kiln_vllm.doctor import storage
from kiln_vllm.entrypoint import host_cache, host_memory, serve
from kiln_vllm.facts import Facts
from kiln_vllm.histories import settings
from kiln_vllm.small_glm.config import model_config
from kiln_vllm.small_glm.design import SHAPES

GIB = 1 << 30
ON = {"KILN_HOST_CACHE": "1", "KILN_HISTORY_STORE": "1"}
PROFILE = ["-tp=4", "--enable-prefix-caching", '--speculative-config={"method": "mtp"}']
IMAGE = Facts("id", "default", PROFILE, ON, features=[{"name": "host-cache", "switch": ""}])


@pytest.fixture
def model(tmp_path):
    """GLM-5.2's config, and as many bytes of weights."""
    (folder := tmp_path / "glm").mkdir()
    design = replace(SHAPES["nvfp4"], layers=78, dense_layers=3)
    (folder / "config.json").write_text(json.dumps(model_config(design, [0])))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(280 * GIB)
    return folder


@pytest.fixture
def arrange(model, monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "ROOT", tmp_path / "histories")
    monkeypatch.setattr(os, "memfd_create", lambda *_: 7, raising=False)

    def arrange(*words, host=1024, limit=None, image=IMAGE, **env):
        monkeypatch.setattr(host_memory, "host_bytes", lambda field: host * GIB)
        monkeypatch.setattr(host_memory, "limit_bytes", lambda: limit and limit * GIB)
        asked = flags.effective(PROFILE, [str(model), *words])
        arranged, said = host_cache.arrange(image, asked, serve.environment(image, env))
        return flags.parse(arranged.words()), "\n".join(map(str, said))

    return arrange


def is_ours(arranged):
    return "HostCache" in str(arranged.get("kv-transfer-config"))


@pytest.mark.parametrize(
    ("host", "limit", "gib"),
    [(2048, None, 175), (512, None, 175), (448, None, 128), (256, None, 54), (2048, 200, 80), (48, None, 2)],
)
def test_the_size_follows_the_host_the_container_and_the_weights(arrange, host, limit, gib):
    arranged, said = arrange(host=host, limit=limit)
    assert is_ours(arranged) and abs(arranged.offloaded_bytes / GIB - gib) < 1
    assert f"the host has {host} GiB" in said and "history store: /" in said


@pytest.mark.parametrize(("host", "limit"), [(23, None), (1024, 32)])
def test_with_little_memory_the_server_starts_with_none_and_says_so(arrange, model, host, limit):
    arranged, said = arrange(host=host, limit=limit)
    assert arranged.words() == PROFILE and said.startswith(f"host cache: none, since the host has {host} GiB")
    assert storage.check_host_cache(flags.parse([str(model), *PROFILE]), {}).status == "warn"


def test_a_given_size_wins_and_needs_no_shared_memory(arrange):
    arranged, _ = arrange("--kv-offloading-size=900000", host=10**6)
    assert is_ours(arranged) and arranged.offloaded_gib == 900000
    assert not arranged.get("kv-transfer-config")["kv_connector_extra_config"]["may_shrink"]
    with pytest.raises(
        KilnError, match="asks for 128 GiB of memory, and the host has 1024 GiB and the container 64"
    ):
        arrange("--kv-offloading-size=128", limit=64)


@pytest.mark.parametrize("size", ["0", "None"])
def test_a_size_of_nothing_turns_it_off(arrange, size):
    assert arrange(f"--kv-offloading-size={size}")[0].words() == PROFILE


@pytest.mark.parametrize(
    ("words", "env", "why"),
    [
        ([], {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}, "expandable"),
        (['--kv-transfer-config={"kv_connector": "NixlConnector"}'], {}, "--kv-transfer-config"),
        (["--kv-offloading-size=8", "--kv-offloading-backend=lmcache"], {}, "lmcache"),
        (['--attention-config={"hisparse_config": {}}'], {}, "HiSparse"),
        (["--no-enable-prefix-caching"], {}, "--no-enable-prefix-caching"),
        (["-dp", "2"], {}, "--data-parallel-size 2"),
        (["--nnodes=2"], {}, "--nnodes"),
        (["--enable-lora"], {}, "--enable-lora"),
    ],
)
def test_a_setting_that_does_not_go_with_it_leaves_the_flags_alone(arrange, words, env, why):
    arranged, said = arrange(*words, **env)
    assert arranged.values == flags.effective(PROFILE, words).values and why in said


def test_each_flag_that_it_looks_for_is_vllms():
    assert {*host_cache._CONFLICTING, *host_cache._USUAL} <= NAMES


@pytest.mark.parametrize("config", ['{"model_type": "whisper"}', "[]", "{"])
def test_another_model_is_left_alone(arrange, model, config):
    (model / "config.json").write_text(config)
    assert arrange()[0].words() == PROFILE


def test_vllms_own_cache_is_still_held_to_its_shared_memory(arrange):
    arranged, said = arrange(KILN_HOST_CACHE="0")
    assert arranged == flags.parse(PROFILE) and "none, since KILN_HOST_CACHE is not 1" in said
    with pytest.raises(KilnError, match="--shm-size 1000016g"):
        arrange("--kv-offloading-size=1000000", image=replace(IMAGE, features=[]))


def test_the_variables_are_checked_and_known(arrange):
    assert arrange(KILN_HOST_CACHE_TOKENS="100000")[0].offloaded_gib == 9
    with pytest.raises(UsageError, match="KILN_HISTORY_HOURS must be a whole number"):
        arrange(KILN_HISTORY_HOURS="1d")
    assert serve.unread_switches(IMAGE, ON) == []
    assert len(serve.unread_switches(replace(IMAGE, features=[]), ON)) == 2


@pytest.mark.parametrize(
    ("words", "env", "why"),
    [
        ([], {"KILN_HISTORY_STORE": "0"}, "KILN_HISTORY_STORE"),
        ([], {"VLLM_SERVER_DEV_MODE": "1"}, "change the weights"),
        (["--speculative-config.model=/draft"], {}, "outside the model's folder"),
        (["--load-format=runai_streamer"], {}, "outside the model's folder"),
        (["--prefix-caching-hash-algo=xxhash"], {}, "other hashes"),
    ],
)
def test_the_host_cache_serves_without_a_store(arrange, words, env, why):
    arranged, said = arrange(*words, **env)
    assert is_ours(arranged) and "secondary_tiers" not in str(arranged.values)
    assert "history store: none" in said and why in said and not settings.ROOT.exists()


def test_so_it_does_where_the_store_cannot_be_made(arrange):
    settings.ROOT.write_text("a file")
    arranged, said = arrange()
    assert is_ours(arranged) and f"none, since cannot use {settings.ROOT}" in said


def test_a_start_deletes_old_histories_even_with_the_store_off(arrange):
    (old := settings.ROOT / ("a" * 32) / "00").parent.mkdir(parents=True)
    old.touch()
    os.utime(old, (0, 0))
    arrange(KILN_HOST_CACHE="0")
    assert list(settings.ROOT.iterdir()) == []


def test_only_a_server_that_waits_for_the_gpus_tells_the_one_before_it(arrange, tmp_path):
    arrange(KILN_HOLD=str(tmp_path / "hold"))
    assert list(settings.ROOT.iterdir()) == []
    (tmp_path / "hold").touch()
    arrange(KILN_HOLD=str(tmp_path / "hold"))
    assert [path.name for path in settings.ROOT.iterdir()] == ["successor"]


@pytest.mark.parametrize(
    ("groups", "files", "gib"),
    [
        ("0::/", {"memory.max": "max", "memory.high": "max"}, None),
        ("0::/", {"memory.max": 64 * GIB, "memory.high": 48 * GIB}, 48),
        ("0::/pods/one", {"pods/memory.max": 32 * GIB, "pods/one/memory.max": "max"}, 32),
        ("4:memory:/docker/abc\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 64 * GIB}, 64),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, None),
        ("4:memory:/pods/one", {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {GIB}"}, 1),
        ("", {}, None),
    ],
)
def test_the_limit_is_read_from_either_kind_of_cgroup(tmp_path, monkeypatch, groups, files, gib):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in {
        **files,
        "proc/self/cgroup": groups,
        "proc/meminfo": "MemTotal:  1056763904 kB\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.limit_bytes(tmp_path) == (gib and gib * GIB)
