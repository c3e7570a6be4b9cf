"""The layer builders, on tiny wheels."""

import hashlib
import io
import json
import marshal
import os
import tarfile
import zipfile

import pytest
import zstandard

from kiln.build import compare
from kiln.build.builders import base_report, patch_layer, tree_layer, vllm_source, wheel_layer
from kiln.build.builders.places import SITE_PACKAGES
from kiln.errors import KilnError


def wheel(folder, name, files):
    info = f"{name}-1.0.dist-info"
    files = {
        **files,
        f"{info}/METADATA": f"Name: {name}\nVersion: 1.0\nLicense-Expression: MIT\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{info}/RECORD": "",
    }
    path = folder / f"hash-{name}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return {"name": name, "file": f"{name}-1.0-py3-none-any.whl", "path": str(path), "sha256": "0" * 64}


def wheels_layer(out, *wheels, conflicts=()):
    wheel_layer.build({"name": out.name, "wheels": wheels, "conflicts": conflicts}, out)
    return out


def tree(folder, text="hello\n"):
    (folder / "in/bin").mkdir(parents=True)
    (folder / "in/bin/tool").write_text(text)
    (folder / "in/bin/tool").chmod(0o700)
    (folder / "in/link").symlink_to("bin/tool")
    spec = {"name": "tiny", "trees": {"opt": str(folder / "in")}, "writable": ["tmp"], "packages": None}
    tree_layer.build(spec, folder / "out")
    return folder / "out"


def tar_of(layer):
    return zstandard.open(layer / "blob").read()


def contents(layer):
    archive = tarfile.open(fileobj=io.BytesIO(tar_of(layer)))  # noqa: SIM115
    return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


@pytest.mark.parametrize(("umask", "cores"), [(0o022, "1"), (0o077, "7"), (0, "0")])
def test_a_tiny_tree_has_one_digest(tmp_path, monkeypatch, umask, cores):
    monkeypatch.setenv("NIX_BUILD_CORES", cores)
    before = os.umask(umask)
    try:
        layer = tree(tmp_path)
    finally:
        os.umask(before)
    about = json.loads((layer / "layer.json").read_bytes())
    assert about["digest"] == "sha256:2d8ba21ee8338bd62614f3b4fa5b59c1298dec589e0500c54570a96d3d23becb"
    assert about["digest"] == "sha256:" + hashlib.sha256((layer / "blob").read_bytes()).hexdigest()
    assert about["diff_id"] == "sha256:" + hashlib.sha256(tar_of(layer)).hexdigest()


def test_owners_modes_and_times_are_fixed(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(tar_of(tree(tmp_path)))) as archive:
        assert {(each.uid, each.gid, each.mtime) for each in archive} == {(0, 0, 1)}
        modes = {each.name: each.mode for each in archive}
    assert modes == {"tmp": 0o1777, "opt": 0o755, "opt/bin": 0o755, "opt/bin/tool": 0o755, "opt/link": 0o777}


def test_a_wheel_gets_scripts_bytecode_and_a_record(tmp_path):
    files = {
        "a/__init__.py": "x = 1\n",
        "a/template.py": "print 'not Python 3'\n",
        "a-1.0.data/scripts/old": "#!python\nimport a\n",
        "a-1.0.dist-info/entry_points.txt": "[console_scripts]\nnew = a:main\n",
    }
    found = contents(wheels_layer(tmp_path / "out", wheel(tmp_path, "a", files)))
    assert found["usr/bin/old"] == b"#!/usr/bin/python3\nimport a\n"
    assert found["usr/bin/new"].startswith(b"#!/usr/bin/python3\n")
    (pyc,) = [data for path, data in found.items() if path.endswith(".pyc")]
    assert marshal.loads(pyc[16:]).co_filename == f"/{SITE_PACKAGES}/a/__init__.py"
    assert b"../../../bin/old,sha256=" in found[f"{SITE_PACKAGES}/a-1.0.dist-info/RECORD"]


def test_a_wheel_cannot_write_outside_the_image(tmp_path):
    with pytest.raises((KilnError, ValueError), match="escape"):
        wheels_layer(tmp_path / "out", wheel(tmp_path, "a", {"../../../../../escape": ""}))


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("second", "loser", "kept"),
    [("one", None, b"one"), ("two", "a", b"two"), ("two", "b", b"one"), ("two", None, None)],
)
def test_two_wheels_that_own_one_path(tmp_path, together, second, loser, kept):
    wheels = [wheel(tmp_path, "a", {"shared.txt": "one"}), wheel(tmp_path, "b", {"shared.txt": second})]
    path = f"{SITE_PACKAGES}/shared.txt"

    def build():
        groups = enumerate([wheels] if together else [wheels[:1], wheels[1:]])
        conflicts = [{"path": path, "loser": loser}]
        layers = [
            wheels_layer(tmp_path / str(number), *group, conflicts=conflicts) for number, group in groups
        ]
        base_report.check_overlap(layers)
        return {name: data for layer in layers for name, data in contents(layer).items()}

    if kept:
        assert build()[path] == kept
    else:
        with pytest.raises(KilnError, match=r"a and b both own /.*shared.txt"):
            build()


def patched(folder, context):
    patch = folder / "change.patch"
    patch.write_text(
        "Why: a test.\n\nDrop when: never.\n\n--- a/vllm/x.py\n+++ b/vllm/x.py\n"
        f"@@ -1,2 +1,2 @@\n {context}\n-b = 2\n+b = 14\n"
    )
    source = wheel(folder, "vllm", {"vllm/x.py": "a = 1\nb = 2\n", "vllm/__init__.py": ""})
    spec = {"wheels": [source], "patches": [{"name": patch.name, "path": str(patch)}]}
    patch_layer.build(spec | {"compileCsrc": False, "precompiledFlashinfer": True}, folder / "out")
    return contents(folder / "out")


def test_the_patch_layer_holds_only_what_changed(tmp_path):
    found = patched(tmp_path, "a = 1")
    assert found.pop(f"{SITE_PACKAGES}/vllm/x.py") == b"a = 1\nb = 14\n"
    assert [path.rpartition("/")[2].split(".")[0::2] for path in found] == [["x", "pyc"]]


def test_a_patch_that_does_not_apply_is_named(tmp_path):
    with pytest.raises(KilnError, match=r"change\.patch"):
        patched(tmp_path, "a = 0")


def test_the_check_of_vllms_names_does_not_see_what_a_patch_has_deleted(tmp_path):
    deleted = ["vllm/x.py", "vllm/gone/__init__.py", "vllm/gone/y.py"]
    source = wheel(tmp_path, "vllm", dict.fromkeys([*deleted, "vllm/__init__.py", "vllm/gone_not.py"], "a\n"))
    patch = tmp_path / "delete.patch"
    patch.write_text("".join(f"--- a/{path}\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n" for path in deleted))
    spec = {"wheels": [source], "patches": [{"name": patch.name, "path": str(patch)}]}
    patch_layer.build(spec | {"compileCsrc": False, "precompiledFlashinfer": True}, tmp_path / "out")
    with vllm_source.opened(source["path"], [tmp_path / "out"]) as patched:
        assert patched.paths == {"vllm/__init__.py", "vllm/gone_not.py"}
        assert (patched.path_of("vllm.x"), patched.text("vllm/gone/y.py")) == (None, "")


def test_a_mismatch_names_the_first_file(tmp_path):
    first, same, other = tree(tmp_path / "1"), tree(tmp_path / "2"), tree(tmp_path / "3", "hullo\n")
    assert compare.trees(first, same) is None
    assert compare.trees(first, other) == "/opt/bin/tool differs in contents"
    assert compare.trees(tmp_path / "1/in", tmp_path / "3/in") == "bin/tool differs"
