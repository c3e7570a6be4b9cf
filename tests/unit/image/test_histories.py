"""The history store's files, its writer, and what keys it."""

import errno
import os
import shutil
import stat
import time
from types import SimpleNamespace

import pytest

from kiln.errors import KilnError
from kiln.formats import flags
from kiln_vllm.histories import identity, store, writer
from kiln_vllm.histories.store import Store
from kiln_vllm.histories.writer import Writer

BLOCK = 4096
FILE = BLOCK + store.CHECKSUM_BYTES
HOUR_NS = 3600 * 10**9


def keys(agent, count):
    return [bytes([agent, place]) * 18 for place in range(count)]


def values(key):
    return memoryview((key * BLOCK)[:BLOCK])


def files(root):
    return sorted(root.glob("*/*"))


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """A volume with room for `spare` blocks of the store, beyond the GiB that must stay free."""
    state = SimpleNamespace(spare=10**6)

    def usage(root):
        os.stat(root)  # noqa: PTH116
        return SimpleNamespace(used=0, free=(1 << 30) + (state.spare - len(files(root))) * FILE)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return state


@pytest.fixture
def release(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STOP_SECONDS", 600)

    def start(name="good", blocks=1000, daily=1000, is_unchanged=lambda: True):
        cache = SimpleNamespace(block_bytes=BLOCK, blocks=500, find=lambda key: (values(key), is_unchanged))
        kept = Store(tmp_path / "histories", name, "layout", blocks * FILE, hours=24)
        writing = Writer(kept, cache, daily * FILE, (told := []).append)

        def finish(*histories):
            for history in histories:
                writing.add(history.copy)
                time.sleep(0.002)  # which puts the histories' times in order
            writing.catch_up()

        def holds(history):
            return [
                kept.read(key, into := memoryview(bytearray(BLOCK))) and into == values(key)
                for key in history
            ]

        return SimpleNamespace(
            store=kept, root=kept.root, writer=writing, finish=finish, holds=holds, told=told
        )

    return start


def test_a_release_reads_what_it_wrote_and_only_its_user_can(release):
    release().finish(keys(1, 9))
    again, other = release(), release("bad")
    assert len(again.store) == 9 and all(again.holds(keys(1, 9)))
    assert len(other.store) == 0 and not any(other.holds(keys(1, 9)))
    again.root.chmod(0o770)  # as Kubernetes does
    again.finish(keys(2, 1))
    assert {stat.S_IMODE(path.stat().st_mode) for path in [again.root, *again.root.rglob("*")]} == {
        0o700,
        0o600,
    }


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data, other: data[:-1],
        lambda data, other: b"",
        lambda data, other: bytes(len(data)),
        lambda data, other: other,
    ],
)
def test_a_damaged_block_is_refused_and_deleted(release, damage):
    (good := release()).finish(keys(1, 2))
    first, second = files(good.root)
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    assert good.holds(keys(1, 2)) == [False, True]
    assert files(good.root) == [second] and len(good.store) == 1


def test_so_is_one_from_another_release(release):
    release("bad").finish(keys(1, 1))
    [theirs] = files((good := release()).root)
    good.finish(keys(1, 1))
    [ours] = set(files(good.root)) - {theirs}
    theirs.replace(ours)
    assert good.holds(keys(1, 1)) == [False]


def test_a_block_whose_memory_was_reused_is_not_kept(release):
    (good := release(is_unchanged=lambda: False)).finish(keys(1, 3))
    assert files(good.root) == [] and len(good.store) == 0


def test_a_bad_release_cannot_push_out_the_one_before_it(release):
    release("oldest", blocks=40).finish(keys(1, 20))
    release("good", blocks=40).finish(keys(1, 20))
    bad = release("bad", blocks=40)
    for agent in range(5):
        bad.finish(keys(agent, 15))
    assert len(files(bad.root)) <= 40 and all(bad.holds(keys(4, 15)))
    assert all(release("good").holds(keys(1, 20))) and len(release("oldest").store) == 0


def test_the_history_that_has_paused_longest_goes_first_and_from_its_end(release):
    good = release(blocks=40)
    for history in (keys(1, 8), keys(2, 8), keys(1, 8), keys(3, 8)):
        good.finish(history)
    assert all(good.holds(keys(1, 8) + keys(3, 8)))
    held = good.holds(keys(2, 8))
    assert held == sorted(held, reverse=True) and 2 < sum(held) < 5


def test_a_history_that_is_too_long_keeps_its_start(release):
    (good := release(blocks=20)).finish(keys(1, 30))
    assert good.holds(keys(1, 30)) == [True] * 10 + [False] * 20


def test_it_takes_a_share_of_the_volume_and_gives_it_back_when_others_fill_that(release, disk, caplog):
    disk.spare = 40
    (good := release()).finish(keys(1, 30))
    assert len(files(good.root)) == 10
    disk.spare = -1
    good.finish(keys(2, 5))
    assert files(good.root) == [] and "no room to spare" in caplog.text
    assert [tier.active for tier in good.told] == [False] and "no room to spare" in good.told[0].detail
    disk.spare, good.writer._resumes = 40, 0
    good.finish(keys(3, 5))
    assert [tier.active for tier in good.told] == [False, True]


@pytest.mark.parametrize("hours", [-25, 2])
def test_a_running_server_deletes_any_releases_old_blocks_and_nothing_else(release, monkeypatch, hours):
    release("bad").finish(keys(1, 2))
    good = release()
    (good.root / "notes").mkdir()
    (good.root / "notes/mine").touch()
    (good.root / ("f" * 32)).symlink_to("notes")
    for path in files(good.root):
        os.utime(path, ns=(time.time_ns() + hours * HOUR_NS,) * 2)
    monkeypatch.setattr(writer, "_SWEEP_SECONDS", -1)
    good.finish()
    assert {path.name for path in files(good.root)} == {"mine"}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_a_write_that_fails_is_told_once_and_leaves_nothing(release, monkeypatch, caplog, code):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fdatasync", fail)
    good = release()
    good.finish(keys(1, 9))
    good.finish(keys(2, 9))
    good.writer._pool.shutdown()
    assert files(good.root) == [] and caplog.text.count(os.strerror(code)) == 1


@pytest.mark.parametrize("reason", ["successor", "stop"])
def test_it_keeps_to_its_allowance_until_the_histories_are_about_to_be_lost(release, reason):
    good = release(daily=6)
    good.finish(keys(1, 10), keys(2, 10))
    assert good.holds(keys(2, 10)) == [True] * 6 + [False] * 4 and len(good.store) == 6
    if reason == "stop":
        good.writer.start()
        good.writer.stop()
    else:
        writer.announce_successor(good.root)
        good.finish()
    assert all(good.holds(keys(1, 10) + keys(2, 10)))
    (after := release(daily=6)).finish(keys(3, 10))
    assert sum(after.holds(keys(3, 10))) == 6


def key(*words, image="id", **env):
    return identity.of_settings(image, flags.parse(["-tp=4", *words]), env)


def test_whatever_could_change_a_value_changes_the_key():
    others = [key(image="other"), key("--kv-cache-dtype=fp8"), key("-cc.mode=3"), key("--a-later-vllms-flag")]
    names = [
        "KILN_FUSED_DECODE",
        "VLLM_BATCH_INVARIANT",
        "NCCL_ALGO",
        "CUBLAS_WORKSPACE_CONFIG",
        "LD_PRELOAD",
    ]
    others += [key(**{name: "1"}) for name in names]
    assert len({key(), *others}) == len(others) + 1


def test_what_differs_between_two_starts_of_a_release_does_not():
    words = ["/elsewhere", "--port=1", "--api-key=new", "--kv-offloading-size=9", "--enable-log-requests"]
    names = [
        "HOSTNAME",
        "POD_IP",
        "KILN_HOLD",
        "VLLM_API_KEY",
        "KILN_PROD_PORT_8000_TCP",
        "NVIDIA_VISIBLE_DEVICES",
    ]
    assert key(*words, **dict.fromkeys(names, "1")) == key()


def test_one_changed_byte_of_the_weights_is_seen_though_size_and_time_are_kept(tmp_path):
    (model := tmp_path / "model").mkdir()
    (blob := tmp_path / "blob").write_bytes(bytes(1 << 20))
    (model / "model.safetensors").symlink_to(blob)
    before, found = identity.of_files(str(model), []), blob.stat()
    (model / ".cache").mkdir()
    (model / ".cache/lock").touch()
    model = model.rename(tmp_path / "moved")
    assert identity.of_files(str(model), []) == before
    while blob.stat().st_ctime_ns == found.st_ctime_ns:  # the clock of files is coarse
        blob.write_bytes(bytes(5000) + b"\1" + bytes((1 << 20) - 5001))
        os.utime(blob, ns=(found.st_atime_ns, found.st_mtime_ns))
    assert identity.of_files(str(model), []) != before


def test_code_from_outside_the_image_counts_too(tmp_path):
    edited = "/usr/lib/python3.12/site-packages/vllm/envs.py"
    (tmp_path / "mounts").write_text(f"/dev/vda /model ext4 ro 0 0\n/dev/vda {edited} ext4 ro 0 0\n")
    assert identity.outside_code({"PYTHONPATH": "/site"}, tmp_path / "mounts") == ["/site", edited]
    (source := tmp_path / "plugin.py").write_text("a")
    before = [identity.of_files("/absent", [str(top)]) for top in (tmp_path, source)]
    source.write_text("b")
    assert not {identity.of_files("/absent", [str(top)]) for top in (tmp_path, source)} & {*before}


def test_a_folder_with_too_many_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_FILES", 1)
    (tmp_path / "one").touch()
    with pytest.raises(KilnError, match="holds over 1 files"):
        identity.of_files(str(tmp_path), [])
