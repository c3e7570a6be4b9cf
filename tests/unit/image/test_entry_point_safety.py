"""Where the server listens, and what it makes of a full or a damaged cache."""

import errno
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from kiln.errors import UsageError
from kiln.formats import flags
from kiln_vllm.entrypoint import caches, damage, listening, serve
from kiln_vllm.environment import cache_environment
from kiln_vllm.facts import Facts
from tests.support.gpucode import cubin

IMAGE_ID = "ab" * 32


@pytest.mark.parametrize(
    ("words", "only_ipv6", "host"),
    [([], 0, "::"), ([], 1, None), (["--host=0.0.0.0"], 0, "0.0.0.0"), (["--uds=/tmp/s"], 0, None)],
)
def test_the_default_address_takes_both_families(words, only_ipv6, host):
    with mock.patch.object(socket, "socket") as made:
        made().__enter__().getsockopt.return_value = only_ipv6
        asked = listening.on_both_families(flags.parse(["org/glm", *words]))
    assert (asked.model, asked.get("host")) == ("org/glm", host)


@pytest.mark.parametrize(
    ("words", "device"),
    [
        (["-tp=4"], "lo"),
        (["-tp=8", "--nnodes=2"], None),
        (["--kv-transfer-config.kv_connector=NixlConnector"], None),
        (["--kv-transfer-config.kv_connector_extra_config.blocks_per_chunk=4"], "lo"),
    ],
)
def test_ranks_on_one_machine_keep_to_loopback(words, device):
    assert listening.between_ranks(flags.parse(["org/glm", *words])).get("NCCL_SOCKET_IFNAME") == device


def test_a_host_with_no_ipv6_keeps_vllms_default():
    with mock.patch.object(socket, "socket", side_effect=OSError(errno.EAFNOSUPPORT, "no IPv6")):
        assert listening.on_both_families(flags.parse(["org/glm"])).get("host") is None


@pytest.mark.parametrize("text", ["0", "-1", "64M", "1.5"])
def test_a_bad_limit_is_refused_before_the_start(text):
    with pytest.raises(UsageError, match="KILN_MAX_BODY_MIB must be a whole number above 0"):
        serve.environment(Facts(IMAGE_ID, "default", [], {}), {"KILN_MAX_BODY_MIB": text})


def test_only_the_caches_on_a_full_volume_move(tmp_path, monkeypatch):
    environ = {name: str(tmp_path / name) for name in cache_environment(IMAGE_ID)}
    environ |= {"TMPDIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "full")}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=(path.name != "full") << 40))
    [(name, folder)] = caches.spilled(IMAGE_ID, environ).items()
    assert name == "TRITON_CACHE_DIR" and Path(folder).is_relative_to(tmp_path / "kiln-cache")


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("deepgemm/cache/a/kernel.cubin", None),
        ("triton/A/a.cubin", None),
        ("triton/A/a.so", None),
        ("triton/A/a.json", b'{"name": "a"}'),
    ],
)
def test_a_kernel_with_an_unfinished_file_is_removed(tmp_path, name, whole):
    whole = whole or cubin({"kernel": bytes(range(256))})
    environ = {"DG_JIT_CACHE_DIR": str(tmp_path / "deepgemm"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    path, half = tmp_path / name, whole[: len(whole) // 2]
    for data in (b"", whole[:-1], half, half.ljust(len(whole), b"\0"), whole):
        path.parent.mkdir(parents=True)
        path.write_bytes(data)
        assert damage.remove(environ) == ([] if data == whole else [path.parent])
        assert path.exists() == (data == whole)
