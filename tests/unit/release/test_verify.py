import json
import posixpath

import pytest

from kiln.release.oci import layers
from tests.support import oci
from tests.support.commands import kiln, refused, report
from tests.support.gpucode import library
from tests.support.ledgers import entry, write

OTHER = library({"marlin_moe": b"other code"})
KERNELS = posixpath.dirname(oci.MOE)


@pytest.fixture
def layout(tmp_path):
    return oci.make_layout(tmp_path / "result")


@pytest.mark.parametrize("compression", ["zstd", "gzip"])
def test_a_whole_image_verifies_and_its_marlin_hash_follows_the_code(tmp_path, compression):
    hashes = set()
    for arm, moe in (("a", b"one"), ("b", b"one"), ("c", b"two")):
        layout = oci.make_layout(tmp_path / arm, arm, moe=moe, compression=compression)
        found = report("verify", layout)
        assert (found["digest"], found["marlin"]) == (
            oci.digest(layout),
            oci.record(layout)["marlin"]["sha256"],
        )
        hashes.add(found["marlin"])
    assert len(hashes) == 2


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (oci.flip, "is damaged"),
        (lambda path: oci.flip(path, 0), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes() + b" "), "is damaged"),
        (lambda path: path.unlink(), "is missing"),
    ],
)
def test_damage_to_any_blob_is_refused_by_its_digest(layout, damage, named):
    blobs = list((layout / "blobs/sha256").iterdir())
    assert len(blobs) == 6
    for path in blobs:
        whole = path.read_bytes()
        damage(path)
        assert f"sha256:{path.name} {named}" in refused("verify", layout)
        path.write_bytes(whole)


def test_every_damaged_blob_is_named_at_once(layout):
    damaged = [oci.layer(layout, name) for name in ("system", "kernels")]
    for digest in damaged:
        oci.flip(oci.blob(layout, digest))
    message = refused("verify", layout)
    assert [message.count(f"blob {digest} is damaged") for digest in damaged] == [1, 1]


@pytest.mark.parametrize(
    "on_top",
    [
        {oci.MOE: OTHER},
        {f"./{oci.SITE}/vllm/../kiln_kernels/_marlin_moe.so": OTHER},
        {oci.MOE: "/elsewhere.so", "/elsewhere.so": OTHER},
        {KERNELS: "/elsewhere"},
        {f"{KERNELS}/.wh._marlin_moe.so": b""},
        {f"{oci.SITE}/.wh.kiln_kernels": b""},
        {f"{KERNELS}/.wh..wh..opq": b""},
    ],
    ids=["file", "odd path", "link", "linked folder", "whiteout", "folder whiteout", "opaque folder"],
)
def test_a_marlin_library_swapped_by_a_later_layer_is_refused_by_its_path(tmp_path, on_top):
    layout = oci.make_layout(tmp_path, on_top=on_top)
    message = refused("verify", layout)
    assert f"the Marlin library {oci.MOE!r} was swapped" in message
    assert oci.layer(layout, "extra") in message


@pytest.mark.parametrize("path", [f"{KERNELS}/_more.so", "/link/_marlin_moe.so"])
def test_gpu_code_that_the_record_lacks_is_refused(tmp_path, path):
    layout = oci.make_layout(tmp_path, on_top={"/link": KERNELS, path: OTHER})
    assert f"adds {path!r}" in refused("verify", layout)


def test_a_later_layer_that_leaves_marlin_as_it_was_passes(tmp_path):
    same = library({"marlin_moe": b"moe code"})
    on_top = {f"{KERNELS}/.wh..wh..opq": b"", oci.MOE: same, f"{KERNELS}/plain.so": b"no GPU code"}
    assert report("verify", oci.make_layout(tmp_path, on_top=on_top))["ok"]


def test_a_record_that_misstates_marlin_is_refused(layout):
    marlin = oci.record(layout)["marlin"]
    oci.edit_record(layout, marlin=marlin | {"sha256": "0" * 64})
    assert f"the Marlin hash is {marlin['sha256']}" in refused("verify", layout)
    oci.edit_record(layout, marlin=marlin | {"libraries": [{"path": "/nowhere.so", "sha256": "0"}]})
    assert "'/nowhere.so' is in no layer" in refused("verify", layout)


def test_a_kernel_list_that_misstates_marlin_is_refused(layout):
    kernels = json.loads((layout / "kernels.json").read_text())
    kernels["libraries"][oci.MOE]["kernels"]["marlin_moe"] = "0" * 64
    (layout / "kernels.json").write_text(json.dumps(kernels))
    assert "kernels.json is wrong about kernel 'marlin_moe'" in refused("verify", layout)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"digest": "sha256:" + "0" * 64}, "but the image is"),
        ({"layers": []}, "disagree on the layers"),
        ({"schema": 2}, "schema 2, and this kiln reads up to 1; upgrade kiln"),
        ({"patches": [{"name": "x"}]}, "patches[0].sha256 is missing"),
        ({"serve": {"args": [4], "env": {}}}, "serve.args[0] must be text, not 4"),
    ],
)
def test_a_record_that_does_not_fit_is_refused_by_every_reader(layout, changes, named):
    oci.edit_record(layout, **changes)
    for command in (["verify", layout], ["inspect", layout], ["diff", layout, layout]):
        assert named in refused(*command)


def test_a_layer_that_expands_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "EXPANDED_LIMIT", 10**6)
    layout = oci.make_layout(tmp_path, on_top={"/zeros": bytes(2 * 10**6)})
    assert "expands past the limit of 1.00 MB" in refused("verify", layout)


def test_a_digest_cannot_name_a_file_outside_the_layout(layout):
    oci.put_index(layout, {"digest": "sha256:../../record.json", "size": 1})
    assert "is not a sha256 digest" in refused("verify", layout)


@pytest.mark.parametrize("platforms", [None, ["arm64", "amd64"]])
def test_an_image_with_no_record_is_verified_as_far_as_it_can_be(tmp_path, platforms):
    layout = oci.make_foreign_layout(tmp_path, platforms)
    assert "not checked: the image has no record" in kiln("verify", layout).out
    assert "no record" in kiln("inspect", layout).out
    (layer,) = report("inspect", layout)["layers"]
    oci.flip(oci.blob(layout, layer["digest"]))
    assert layer["digest"] in refused("verify", layout)


def test_inspect_shows_the_record(layout):
    record, shown = oci.record(layout), " ".join(kiln("inspect", layout).out.split())
    assert report("inspect", layout) == record
    assert "target glm-5.2-4xh200" in shown
    for part in (record["digest"], record["marlin"]["sha256"], "torch 2.14.0", "ceiling", "nvcc -O3"):
        assert part in shown
    assert "--tensor-parallel-size 4 --async-scheduling" in shown
    assert kiln("inspect", layout, "--file", "sbom.spdx.json").out == (layout / "sbom.spdx.json").read_text()


def test_a_ref_that_is_nothing_or_two_things_is_explained(layout, monkeypatch):
    monkeypatch.chdir(layout.parent)
    monkeypatch.delenv("KILN_LEDGER", raising=False)
    assert "no folder or bundle reslut" in refused("inspect", "reslut")
    assert "is not a folder, a bundle, a channel or" in refused("inspect", "out/result")
    assert "no index.json" in refused("inspect", ".")
    write(layout.parent / "releases.jsonl", entry("a", channel="result"))
    assert "both a channel and a path" in refused("inspect", "result")
    assert "no release 1 back" in refused("inspect", "result~1")
    assert report("inspect", "./result")["arm"] == "default"
