"""Every way to reach the image gives the same digest, and an edit changes only what it must."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kiln.build import rebuild
from kiln.build.setup import nix
from tests.host.build.checkout import Checkout


def digest_of(layout):
    return json.loads((layout / "record.json").read_bytes())["digest"]


@pytest.fixture
def checkout(flake, tmp_path):
    return Checkout(flake, tmp_path / "another path's $name")


def source_of(checkout):
    return checkout.result("provenance.json")["predicate"]["buildDefinition"]["externalParameters"]["source"]


def test_docs_and_release_code_keep_the_digest_and_move_the_provenance(checkout, image):
    checkout.edit("README.md", "kiln", "Kiln")
    checkout.edit("src/kiln/release/ledger/ledger_file.py", '"""', '"""Edited. ')
    revision = checkout.git("rev-parse", "HEAD")
    assert checkout.build(umask=0o077) == digest_of(image())
    assert source_of(checkout) == {"revision": revision, "dirty": True}
    revision = checkout.commit()
    done = checkout.kiln("build")
    assert done.stdout.strip() == digest_of(image())
    assert source_of(checkout) == {"revision": revision, "dirty": False}
    assert "building layer" not in done.stderr


def test_a_patch_edit_changes_two_small_layers_and_the_file_is_named(checkout, image):
    checkout.edit("patches/allreduce-fusion-ceiling.patch", ": 14", ": 15")
    checkout.build()
    before = json.loads((image() / "record.json").read_bytes())["layers"]
    new = [layer for layer in checkout.result("record.json")["layers"] if layer not in before]
    assert [layer["name"] for layer in new] == ["patches", "profile"]
    assert sum(layer["size"] for layer in new) < 1e6
    done = checkout.kiln("reproduce", "--against", image())
    assert done.returncode == 1
    assert "vllm/config/compilation.py differs in contents" in done.stderr


def test_plain_nix_builds_it_from_git(flake, image, tmp_path):
    checkout = Checkout(flake, tmp_path / "checkout")
    nix.run("nix", "build", "--out-link", tmp_path / "result", f"git+{checkout.root.as_uri()}#image")
    assert digest_of(tmp_path / "result") == digest_of(image())
    assert checkout.git("rev-parse", "HEAD") in (tmp_path / "result/provenance.json").read_text()


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_kiln_builds_it(flake, image, tmp_path, way):
    checkout = Checkout(flake, tmp_path / "checkout")
    revision = checkout.git("rev-parse", "HEAD")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{checkout.root.as_uri()}"
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout.root], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)
    checkout.root.rename(tmp_path / "gone")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([tmp_path / "site/bin/kiln", "build"], cwd=tmp_path, env=env, text=True)
    assert output.strip() == digest_of(image())
    assert revision in (tmp_path / "result/provenance.json").read_text()


def test_an_empty_store_gets_it_from_a_binary_cache_with_no_index(flake, image, tmp_path, no_index):
    """The image's path is the same there and holds its layers. One layer stands for their gigabytes."""
    cache, store = tmp_path / "cache", tmp_path / "store"
    closure = nix.run("nix-store", "--query", "--requisites", image()).split()
    assert len([path for path in closure if "-layer-" in path]) > 20
    (layer,) = [path for path in closure if path.endswith("-layer-runtime")]
    nix.run("nix", "copy", "--to", f"{cache.as_uri()}?compression=none", layer)
    env = nix.environment()
    env["NIX_CONFIG"] += f"\nstore = {store}\nsubstituters = {cache.as_uri()}\nrequire-sigs = false"

    def in_empty_store(*command):
        return subprocess.check_output(command, env=env | no_index, text=True)

    try:
        # Nothing is built to find the image's path. --max-jobs 0 forbids building.
        found = in_empty_store("nix", "eval", "--max-jobs", "0", "--raw", f"{flake.url}#image.outPath")
        assert found == str(image())
        in_empty_store("nix-store", "--realise", "--max-jobs", "0", layer)
        assert (store / layer.lstrip("/") / "blob").read_bytes() == Path(layer, "blob").read_bytes()
    finally:
        subprocess.run(["chmod", "-R", "u+w", store])


@pytest.mark.parametrize("name", ["system", "layer-media", "layer-patches", "kiln-image-default"])
def test_one_step_of_each_kind_rebuilds_the_same(flake, image, name):
    """`kiln reproduce` does this for every step, which takes too long for each commit."""
    image()
    steps = rebuild.steps(flake.derivation("default"), flake.root / "nix/locks")
    (step,) = [each for each in steps if rebuild.name(each) == name]
    (output,) = flake.realise([step])
    rebuild.again(step)
    assert not output.with_name(f"{output.name}.check").exists()
