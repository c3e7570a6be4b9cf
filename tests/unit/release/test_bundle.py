import gzip
import io
import json
import tarfile
from pathlib import Path

import pytest

from tests.support import oci
from tests.support.commands import attempt, kiln, refused, report

SAMPLE = Path(__file__).parents[2] / "samples" / "bundle-1.tar"
BLOB = "blobs/sha256/" + "0" * 64
# Nothing listens here. A bundle must be refused before any registry is asked.
NOWHERE = "127.0.0.1:1/glm"


@pytest.fixture
def layout(tmp_path):
    return oci.make_layout(tmp_path / "result")


@pytest.fixture
def bundle(layout, tmp_path):
    kiln("export", layout, tmp_path / "release.tar")
    return tmp_path / "release.tar"


def contents(bundle):
    with tarfile.open(bundle) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_a_bundle_holds_the_same_release_and_is_the_same_each_time(layout, bundle, tmp_path):
    assert report("verify", bundle) == report("verify", layout)
    assert report("inspect", bundle) == oci.record(layout)
    kiln("export", bundle, tmp_path / "again.tar")
    assert (tmp_path / "again.tar").read_bytes() == bundle.read_bytes()


def test_the_sample_of_version_1_still_reads():
    assert report("inspect", SAMPLE)["arm"] == "sample"
    found = report("verify", SAMPLE)
    assert (found["left_out"], found["marlin"]) == (1, report("inspect", SAMPLE)["marlin"]["sha256"])


def test_a_partial_bundle_leaves_out_what_the_site_has_and_says_what_was_not_checked(layout, tmp_path):
    patched, partial = oci.make_layout(tmp_path / "patched", "patched"), tmp_path / "partial.tar"
    kiln("export", patched, partial, "--base", layout)
    held = {
        name
        for name in ("system", "vllm", "kernels", "patches")
        if oci.layer(patched, name)[7:] in str(list(contents(partial)))
    }
    assert held == {"patches"}
    assert (layout / "kernels.json").read_bytes() not in contents(partial).values()
    found = report("verify", partial)
    assert (found["left_out"], found["marlin"]) == (4, None)
    assert report("diff", layout, partial)["identity"] == {"arm": {"old": "default", "new": "patched"}}


def test_a_flipped_byte_in_any_blob_is_refused_by_its_digest(bundle):
    with tarfile.open(bundle) as archive:
        blobs = [member for member in archive if member.name.startswith("blobs/")]
    assert len(blobs) == 12
    for member in blobs:
        oci.flip(bundle, member.offset_data + member.size // 2)
        assert f"sha256:{member.name[-64:]} is damaged" in refused("verify", bundle)
        oci.flip(bundle, member.offset_data + member.size // 2)


def test_no_flipped_byte_in_the_index_passes_as_another_release(bundle):
    whole = report("verify", bundle)
    with tarfile.open(bundle) as archive:
        index = archive.getmember("index.json")
    for position in range(index.offset_data, index.offset_data + index.size, 5):
        oci.flip(bundle, position)
        outcome = attempt("verify", bundle, "--json")
        assert outcome.status == 1 or json.loads(outcome.out) == whole
        oci.flip(bundle, position)


def test_a_missing_blob_is_refused_by_its_digest(layout, bundle):
    members, digest = contents(bundle), oci.layer(layout, "system")
    del members[f"blobs/sha256/{digest[7:]}"]
    bundle.write_bytes(oci.tar(members))
    assert f"blob {digest} is missing" in refused("verify", bundle)


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("../outside", {}, "the path '../outside' escapes"),
        ("blobs/sha256/../../../outside", {}, "escapes"),
        ("/tmp/outside", {}, "the path '/tmp/outside' escapes"),
        ("../folder", {"type": tarfile.DIRTYPE}, "escapes"),
        (BLOB, {"type": tarfile.SYMTYPE, "linkname": "../../../outside"}, "is a link"),
        (BLOB, {"type": tarfile.LNKTYPE, "linkname": "../outside"}, "is a link"),
        (BLOB, {"type": tarfile.GNUTYPE_SPARSE}, "is sparse"),
        (BLOB, {"type": tarfile.FIFOTYPE}, "does not belong"),
        ("notes.txt", {}, "'notes.txt' does not belong"),
        ("index.json", {}, "holds 'index.json' twice"),
        (BLOB, {"size": 10**12}, "expands to at least 1000.00 GB, past the limit of 64.00 GB"),
    ],
)
def test_a_member_that_does_not_belong_is_refused_by_name(bundle, name, fields, named):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    bundle.write_bytes(member.tobuf(tarfile.GNU_FORMAT) + bundle.read_bytes())
    assert named in refused("import", bundle, NOWHERE)
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["release.tar", "result"]


def test_the_size_limit_can_be_set(bundle):
    assert "past the limit of 1.00 kB" in refused("import", bundle, NOWHERE, "--max-size", 1000)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: data[: len(data) // 2], "is cut short"),
        (lambda data: data[:-1024], "is cut short"),
        (lambda data: b"", "is not a kiln bundle"),
        (lambda data: b"text" * 200, "is not a kiln bundle"),
        (gzip.compress, "is compressed with gzip"),
        (lambda data: oci.tar({"index.json": b"{}"}), "kiln-bundle.json is missing"),
        (lambda data: data.replace(b'"schema":2', b'"schema":3', 1), "schema 3, and this kiln reads up to 2"),
    ],
)
def test_a_file_that_is_not_a_whole_bundle_is_explained(bundle, change, named):
    bundle.write_bytes(change(bundle.read_bytes()))
    assert named in refused("import", bundle, NOWHERE)


def test_a_bundle_that_was_unpacked_and_packed_again_still_reads(layout, bundle):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        folder = tarfile.TarInfo("./blobs")
        folder.type, folder.mtime = tarfile.DIRTYPE, 1.5
        archive.addfile(folder)
        for name, data in contents(bundle).items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    bundle.write_bytes(buffer.getvalue())
    assert report("verify", bundle) == report("verify", layout)


def test_a_failed_export_leaves_the_file_that_was_there(layout, bundle):
    before = bundle.read_bytes()
    oci.flip(oci.blob(layout, oci.layer(layout, "patches")))
    assert "is damaged" in refused("export", layout, bundle)
    assert bundle.read_bytes() == before
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["release.tar", "result"]
