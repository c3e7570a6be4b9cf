"""The memory that a server takes, and the histories that it reads, ahead of vLLM."""

import os
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kiln_vllm.entrypoint import head_start, host_memory, memory_files
from kiln_vllm.histories import settings
from kiln_vllm.histories.store import CHECKSUM_BYTES, Store

MIB = 1 << 20


@pytest.fixture
def files(monkeypatch):
    monkeypatch.setattr(memory_files, "LEAST_BYTES_IN_A_FILE", MIB)
    descriptors = memory_files.create()
    yield memory_files.paths(os.getpid(), descriptors)
    for each in descriptors:
        os.close(each)


def taken(files):
    return sum(path.stat().st_blocks for path in files) * 512 // MIB


@pytest.mark.parametrize(
    ("size", "room", "weights", "expected"),
    [(64, 200, 100, 64), (4, 200, 100, 3), (0.5, 200, 100, 0), (64, 160, 100, None), (64, 90, 0, None)],
)
def test_memory_is_taken_only_where_it_leaves_room(files, monkeypatch, size, room, weights, expected):
    monkeypatch.setattr(host_memory, "room_bytes", lambda: room * MIB)
    assert head_start.take_memory(files, int(size * MIB), weights * MIB, {}) == (expected is not None)
    assert taken(files) == (expected or 0)
    # Otherwise the ranks may still choose less.
    assert memory_files.settle(files, 1, may_shrink=False) == (1 if expected is None else size * MIB)


def test_memory_that_the_old_release_holds_is_taken_once_that_is_gone(files, monkeypatch, tmp_path):
    (hold := tmp_path / "hold").touch()
    monkeypatch.setattr(host_memory, "room_bytes", lambda: (10 if hold.exists() else 200) * MIB)
    with ThreadPoolExecutor(1) as pool:
        taking = pool.submit(head_start.take_memory, files, 64 * MIB, 0, {"KILN_HOLD": str(hold)})
        time.sleep(0.3)
        before = taken(files)
        hold.unlink()
        assert (before, taking.result(), taken(files)) == (0, True, 64)


def test_the_releases_own_latest_blocks_are_read_as_far_as_there_is_room(tmp_path, monkeypatch):
    stored = {"root": str(tmp_path), "release": "good", "files": "weights", "hours": 24}
    for release in (stored, stored | {"release": "bad"}, stored | {"files": "other"}):
        kept = Store(tmp_path, settings.owner(release), "layout", MIB, hours=24)
        for age in range(5):
            key = bytes([age, release is stored])
            kept.write(key, memoryview(bytes(4096)), time.time_ns() - age * 10**9, lambda: True)
    read, send = {}, os.sendfile

    def watched(to, source, *words):
        read[Path(f"/proc/self/fd/{source}").readlink().name] = send(to, source, *words)

    monkeypatch.setattr(os, "sendfile", watched)
    head_start.read_histories(stored, 3 * (4096 + CHECKSUM_BYTES) + 100)
    assert read == dict.fromkeys(["0001", "0101", "0201"], 4096 + CHECKSUM_BYTES)


def test_histories_are_read_again_with_the_room_that_the_old_release_leaves(tmp_path, monkeypatch):
    (hold := tmp_path / "hold").touch()
    rooms = []

    def read(stored, room):
        rooms.append(room)
        hold.unlink(missing_ok=True)

    monkeypatch.setattr(host_memory, "room_bytes", lambda: 39 if hold.exists() else 75)
    monkeypatch.setattr(head_start, "read_histories", read)
    head_start.keep_reading({}, 32, 31, {"KILN_HOLD": str(hold)})
    assert rooms == [8, 32]


SERVER = """
import json, os, sys
from kiln.formats import flags
from kiln_vllm.entrypoint import head_start, memory_files
transfer = json.dumps({"kv_connector_extra_config": {"descriptors": memory_files.create()}})
words = [sys.argv[1], "--kv-offloading-size=1e9", f"--kv-transfer-config={transfer}"]
head_start.begin(flags.parse(words), os.environ)
try:
    os.wait()
except ChildProcessError:
    print("no child")
"""


def test_it_leaves_the_server_no_child_and_ends_when_the_server_does(tmp_path):
    (hold := tmp_path / "hold").touch()
    environ = os.environ | {"KILN_HOLD": str(hold), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SERVER, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environ) as server:
        server.wait(60)
        said = b""
        # The pipe ends once no process has it open.
        while select.select([server.stdout], [], [], 60)[0] and (more := server.stdout.read1()):
            said += more
        assert (said, more) == (b"no child\n", b"")
