"""A user's own flake, with a private plugin and a repacked vLLM, becomes the real image."""

import json
import os
import re
import shutil
import tarfile
import zipfile

import pytest

from kiln.build import own_flake, places
from kiln.build.pins import local, lockfile
from kiln.build.setup import nix, pinned
from tests.host.build.checkout import Checkout, scratch_cache
from tests.support.package_index import Index, served

FLAKE = """{
  inputs.kiln.url = "git+%s";
  outputs = { self, kiln }: {
    packages.x86_64-linux.default = (kiln.lib.mkArm {
      name = "site";
      flake = self;
      # Compiling the listed kernels for another wheel would take minutes.
      overlays = [ kiln.overlays.control kiln.overlays.default (_: _: { precompile.lists = [ ]; }) ];
    }).image;
  };
}
"""


class Site:
    def __init__(self, kiln, folder):
        folder.mkdir()
        (folder / "flake.nix").write_text(FLAKE % kiln.root.as_uri())
        self.kilns, self.own, self.link = kiln, Checkout.of(folder), folder.parent / "result"
        self.env = os.environ | {"KILN_CACHE": str(scratch_cache(folder.parent / "cache"))}

    def want(self, text):
        (self.own.root / "nix/locks").mkdir(parents=True, exist_ok=True)
        (self.own.root / "nix/locks/wanted.toml").write_text(text)

    def kiln(self, command, *arguments, status=0, **env):
        link = ["--out-link", self.link] if command == "build" else []
        done = self.kilns.kiln(command, "--flake", self.own.root, *link, *arguments, env=self.env | env)
        assert done.returncode == status, done.stderr
        return done

    def result(self, name):
        return json.loads((self.link / name).read_bytes())


def layers_of(layout):
    return {blob.resolve().parent for blob in layout.glob("blobs/sha256/*") if blob.is_symlink()}


@pytest.fixture
def site(flake, image, tmp_path):
    image()
    return Site(Checkout(flake, tmp_path / "kiln"), tmp_path / "my site")


@pytest.fixture
def repacked(site, image, tmp_path):
    """The pinned wheel with one more file, and its source with another. What is built of them is deleted."""
    pins = {pin.kind: pin for pin in lockfile.read(places.locks() / "wheels.json") if pin.name == "vllm"}
    wheel = shutil.copyfile(pinned.path(pins["wheel"]), tmp_path / pins["wheel"].file)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("vllm/repacked.py", f"WHERE = {str(tmp_path)!r}\n")
    with tarfile.open(pinned.path(pins["sdist"]), "r|gz") as sdist:
        members = (each for each in sdist if re.match(r"[^/]+/(csrc|cmake|CMakeLists)", each.name))
        sdist.extractall(tmp_path / "source", members)
    (tree,) = (tmp_path / "source").iterdir()
    (tree / "NOTES").write_text(str(tmp_path))
    yield wheel, Checkout.of(tree)
    if site.link.exists():
        large = layers_of(site.link) - layers_of(image())
        large = {path for path in large if path.name.endswith("-layer-vllm")}
        large.add(nix.fixed_path(local.sha256(wheel), wheel.name))
        site.link.unlink()
        nix.run("nix-store", "--delete", *nix.run("nix-store", "-q", "--referrers-closure", *large).split())
    wheel.unlink()
    shutil.rmtree(tmp_path / "cache")


def test_a_repacked_vllm_and_a_private_plugin_reach_the_record(site, repacked, image, tmp_path):
    wheel, fork = repacked
    with served(Index(tmp_path / "index", dated=False, login="me:hunter2")) as private:
        plugin = private.add("acme-plugin", "1.0", "vllm")
        site.want('[wheels]\npypi = ["acme-plugin"]\n')
        pip = {"PIP_EXTRA_INDEX_URL": private.url}
        moved = json.loads(site.kiln("lock", "--vllm", wheel, "--source", fork.root, "--json", **pip).stdout)
        assert [change["name"] for change in moved["changes"]] == ["acme-plugin", "vllm", "vllm's source"]
        locks = "".join(path.read_text() for path in (site.own.root / "nix/locks").iterdir())
        assert not re.search(rf"://|127\.0\.0\.1|hunter2|{re.escape(str(tmp_path))}", locks)
        assert "git add nix/locks" in site.kiln("build", status=1).stderr
        commit = site.own.commit()

        shutil.rmtree(tmp_path / "cache/local")  # as on another machine
        assert f"{wheel.name}, sha256" in site.kiln("build", status=1, **pip).stderr
        assert "which no local pin has" in site.kiln("setup", plugin, status=1).stderr
        site.kiln("setup", wheel, fork.root, **pip)
    built = site.kiln("build")
    assert "building layer-vllm" in built.stderr
    assert not re.search(r"building \S+\.(o|so)$", built.stderr, re.MULTILINE)

    record, default = site.result("record.json"), json.loads((image() / "record.json").read_bytes())
    assert {"name": "acme-plugin", "version": "1.0", "kind": "pypi"} in record["packages"]
    assert record["versions"]["vllm_source_commit"] == fork.git("rev-parse", "HEAD")
    assert record["marlin"] == default["marlin"]
    sbom = {package["name"]: package for package in site.result("sbom.spdx.json")["packages"]}
    for name, file in {"vllm": wheel, "acme-plugin": plugin}.items():
        assert sbom[name]["checksums"][0]["checksumValue"] == local.sha256(file)
    assert "local file" in sbom["vllm"]["sourceInfo"]
    assert site.result("provenance.json")["predicate"]["buildDefinition"]["externalParameters"]["source"] == {
        "revision": site.kilns.git("rev-parse", "HEAD"),
        "dirty": False,
        "flake": {"revision": commit, "dirty": False},
    }
    assert f"your flake at {commit}\n" in site.kilns.kiln("inspect", site.link).stdout
    assert built.stdout.strip() in site.kiln("reproduce", "--against", site.link).stdout


def test_what_would_be_left_out_of_the_image_stops_the_build(site):
    assert "did you mean default?" in site.kiln("build", "defualt", status=2).stderr
    site.want('[system]\nconda = ["jq"]\n')
    site.own.commit()
    assert "is not what is locked" in site.kiln("build", status=1).stderr
    moved = json.loads(site.kiln("lock", "--json").stdout)["changes"]
    assert "jq" in [change["name"] for change in moved]
    assert [change for change in moved if change["old"]] == []
    site.own.commit()

    site.own.edit("flake.nix", "flake = self;", "")
    assert "without the pins in your nix/locks" in site.kiln("build", status=1).stderr
    site.own.git("checkout", "flake.nix")

    site.kilns.edit("nix/locks/system.json", '"size": ', '"size": 1')
    site.kilns.commit()
    (site.own.root / "flake.lock").unlink()
    assert "made for another kiln" in site.kiln("build", status=1).stderr


def test_its_own_conflicts_are_added_to_kilns(site):
    site.want("")
    (site.own.root / "nix/locks/conflicts.nix").write_text('[ { path = "a"; winner = "b"; loser = "c"; } ]')
    site.own.edit("flake.nix", "}).image;", "}).pins.conflicts;")
    site.own.commit()
    with own_flake.opened(site.own.root) as opened:
        losers = [each["loser"] for each in opened.evaluate("packages.x86_64-linux.default")]
    assert losers == ["torch-c-dlpack-ext", "c"]
