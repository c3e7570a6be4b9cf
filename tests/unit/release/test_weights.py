"""`kiln weights`, the lists that `pin` reads, and what each kind of check sees."""

import codecs
import json
import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from kiln.deploy import questions
from kiln.deploy.render import spec
from kiln.errors import KilnError
from kiln.release.ledger import ledger_file
from kiln.release.weights import listing, survey
from kiln.system import programs
from tests.support import oci
from tests.support.commands import kiln, refused, report

SAMPLE = Path(__file__).parents[2] / "samples" / "weights-1.json"
SHARD = "model-00001-of-00001.safetensors"
BYTES = survey.SMALL + 8


def shard(seed):
    header = json.dumps({"w": {"dtype": "U8", "shape": [BYTES], "data_offsets": [0, BYTES]}}).encode()
    return len(header).to_bytes(8, "little") + header + random.Random(seed).randbytes(8) * (BYTES // 8)


@pytest.fixture
def model(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    (folder / ".cache").mkdir(parents=True)
    (folder / ".cache/download.lock").touch()
    (folder / "config.json").write_text("{}")
    (folder / SHARD).write_bytes(shard(1))
    monkeypatch.setattr(spec, "MODEL", str(folder))
    monkeypatch.setenv("KILN_LEDGER", str(tmp_path / "releases.jsonl"))
    yield folder
    shutil.rmtree(folder)


def faults(listed, **how):
    """As in a container: the survey's text is given to another Python."""
    return questions.weight_faults(
        lambda args, seconds: programs.run([sys.executable, *args], timeout=seconds), listed, **how
    )


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="there is no sha256sum on PATH")
def test_the_list_is_what_sha256sum_writes(model):
    odd = ["a b\\c\nd é", "sub/linked.json"]
    (model / odd[0]).touch()
    (model / "sub").mkdir()
    (model / odd[1]).symlink_to("../config.json")
    (model / "sub/loop").symlink_to("..")
    names = sorted([*odd, "config.json", SHARD])
    theirs = subprocess.run(["sha256sum", *names], cwd=model, capture_output=True, check=True).stdout
    assert kiln("weights", model).out == theirs.decode()
    (model / "SHA256SUMS").write_bytes(theirs)
    assert (
        listing.load(model / "SHA256SUMS").digest
        == listing.load(model).digest
        == f"sha256:{oci.sha256(theirs)}"
    )


def test_a_list_that_is_being_written_into_the_folder_is_not_in_itself(model):
    (model / "list.txt").touch()
    assert list(listing.of_folder(model, (model / "list.txt").stat()).files) == ["config.json", SHARD]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("  ", " *./").encode(),
        lambda text: f"# GLM\n\n{text}{'0' * 64}  .gitattributes".encode(),
        lambda text: "".join(
            f"SHA256 ({line[66:]}) = {line[:64].upper()}\n" for line in text.splitlines()[::-1]
        ).encode(),
        lambda text: SAMPLE.read_bytes(),
    ],
    ids=["bom and crlf", "utf-16", "binary mark", "comments", "tagged", "json"],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "list").write_bytes(saved(listing.load(SAMPLE).text()))
    assert listing.load(tmp_path / "list").digest == json.loads(SAMPLE.read_text())["digest"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "has no files"),
        (f"{'0' * 32}  a", "line 1: expected a SHA-256"),
        (f"{'0' * 64}  /srv/a", "start from the model's folder"),
        (f"{'0' * 64}  ../a", "start from the model's folder"),
        (f"{'0' * 64}  a\n{'1' * 64}  a", "line 2: a has another hash"),
        ('{"schema": 2}', "upgrade kiln"),
    ],
)
def test_a_bad_list_is_named(tmp_path, text, named):
    (tmp_path / "list").write_text(text)
    with pytest.raises(KilnError, match=named):
        listing.load(tmp_path / "list")


@pytest.mark.parametrize("form", ["sha256sum", "json"])
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: os.truncate(path, 1000), "has 1000 bytes"),
        (lambda path: path.write_bytes(shard(2)), "has other contents"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: (path.unlink(), path.symlink_to("../../blobs/abc")), "which is not there"),
        (lambda path: path.with_name("config.json").write_text("[]"), "config.json has other contents"),
        (lambda path: path.with_name("chat_template.jinja").touch(), "is not in the list"),
    ],
    ids=["cut", "same shapes", "pointer", "missing", "link", "config", "added"],
)
def test_the_quick_check_sees(model, form, damage, named):
    (model.parent / "list").write_text(kiln("weights", model, *(["--json"] if form == "json" else [])).out)
    listed = listing.load(model.parent / "list")
    (model / "README.md").touch()
    assert faults(listed) == []
    damage(model / SHARD)
    [fault] = faults(listed)
    assert named in fault


def test_one_flipped_bit_needs_every_byte_or_the_files_time(model):
    listed, began = listing.load(model), time.time() - 1
    oci.flip(model / SHARD, BYTES // 3)
    assert faults(listed) == faults(listed, changed_since=began + 3600) == []
    assert (
        faults(listed, every_byte=True)
        == faults(listed, changed_since=began)
        == [f"{SHARD} has other contents"]
    )


def test_a_cut_checkpoint_is_not_listed(model):
    os.truncate(model / SHARD, 1000)
    assert f"{SHARD} has 1000 bytes, and its header says" in refused("weights", model)


def test_weights_stay_with_their_revision_and_come_back_with_a_rollback(model, tmp_path):
    a, b = (
        report("export", oci.make_layout(tmp_path / arm, arm), tmp_path / f"{arm}.tar")["file"]
        for arm in "ab"
    )
    assert "main is not a commit's hash" in kiln("pin", "prod", a, "--model=glm", "--model-revision=main").err
    digest = report("pin", "prod", a, "--weights", model)["weights"]
    assert report("status", "prod")["rollback_to"] is None
    assert report("pin", "prod", b)["weights"] == digest
    moved = kiln("pin", "prod", b, "--model-revision=1a2b3c4").err
    assert ("this one has none" in moved, "can move" in moved) == (True, False)
    assert report("rollback", "prod")["weights"] == digest
    channel = ledger_file.read(tmp_path / "releases.jsonl").channel("prod")
    assert channel.listing(channel.pinned()) == listing.load(model)
    with pytest.raises(KilnError, match="no `weights` line"):
        channel.listing(replace(channel.pinned(), weights="sha256:0"))


def test_a_list_in_the_folder_that_a_deploy_would_trip_on_is_named(model, capsys):
    (model / "weights.json").touch()
    listed = listing.of_folder(model, (model / "weights.json").stat())
    assert "move weights.json out" in capsys.readouterr().err
    assert faults(listed) == ["weights.json is not in the list"]
