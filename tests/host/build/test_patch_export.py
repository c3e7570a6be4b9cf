"""An arm's patches go out as commits that `git am` takes, and come back as the same image."""

import json
import zipfile

import pytest

from kiln.build import places
from kiln.build.patching import folder
from kiln.build.patching.apply import apply_series
from kiln.build.patching.parse import read
from kiln.build.pins import lockfile
from kiln.build.setup import pinned
from tests.host.build.checkout import Checkout
from tests.host.build.test_patch_import import KINDS, as_range, contents, expected, imported, site
from tests.support.commands import kiln, refused
from tests.support.fork import Repository

__all__ = ["site"]


@pytest.mark.parametrize("kind", KINDS)
def test_git_am_takes_each_kind_of_change_and_an_import_gives_the_patch_back(site, monkeypatch, kind):
    KINDS[kind](site.fork)
    site.fork.commit("Change it\n\nAs in:\n---\ndiff --git a/x b/x")
    series, wanted = imported(site, *as_range(site)), expected(site)
    before = [path.read_bytes() for path in series]
    monkeypatch.setattr("kiln.build.patches.series", lambda _: {"control": series[:1], "mine": series})
    mails = kiln("patch", "export", "mine", "-o", site.scratch / "mails").out.splitlines()
    site.fork.git("reset", "--hard", "upstream")
    site.fork.git("am", "--keep-cr", *mails)
    assert contents(site.fork.root) == wanted
    assert site.fork.git("log", "--format=%s", "upstream..").decode().splitlines() == ["Change it", "own"]
    for source in (as_range(site), mails):
        assert imported(site, *source, "--replace") == series
        assert [path.read_bytes() for path in series] == before


def test_an_export_overwrites_nothing(site):
    assert "is not an empty folder" in refused("patch", "export", "control", "-o", site.root)
    assert "did you mean control?" in refused("patch", "export", "contrl", status=2)


def test_export_then_import_gives_the_same_digest(flake, image, tmp_path):
    """With the real series and wheel, and from an arm other than control."""
    image()
    checkout, fork = Checkout(flake, tmp_path / "kiln"), Repository(tmp_path / "vllm")

    def patch(*words, status=0):
        done = checkout.kiln("patch", *words)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    touched = {change.path for path in (flake.root / "patches").iterdir() for change in read(path).files}
    pins = lockfile.read(places.locks() / "wheels.json")
    [wheel] = [pin for pin in pins if (pin.name, pin.kind) == ("vllm", "wheel")]
    with zipfile.ZipFile(pinned.path(wheel)) as archive:
        archive.extractall(fork.root, {*touched, "vllm/__init__.py"} & {*archive.namelist()})
    fork.commit("upstream")
    fork.git("tag", "upstream")
    fork.write("vllm/ours.py", "OURS = 1\n")
    fork.commit("Add a module")
    patch("import", "mine", "--from=default", "--git", fork.root, "upstream..HEAD")
    digest, record = checkout.build("mine"), checkout.result("record.json")
    default = json.loads((image() / "record.json").read_bytes())
    assert record["serve"] == default["serve"]
    assert record["patches"][:-1] == default["patches"]

    mails = json.loads(patch("export", "mine", "--json", "-o", tmp_path / "mails"))["written"]
    fork.git("reset", "--hard", "upstream")
    series = [
        (each["name"], (checkout.root / "patches" / each["name"]).read_bytes()) for each in record["patches"]
    ]
    wanted = apply_series(series, lambda path: folder.read(fork.root, path))
    fork.git("am", *mails)
    assert {path: folder.read(fork.root, path) for path in wanted} == wanted

    checkout.git("rm", "--force", "overlays/mine.nix", f"patches/{series[-1][0]}")
    patch("import", "mine", "--from=default", "--git", fork.root, "upstream..HEAD")
    assert checkout.build("mine") == digest

    fork.edit("vllm/ours.py", "1", "2")
    fork.commit("Change the module")
    patch("import", "more", "--from=mine", "--git", fork.root, "upstream..HEAD")
    patch("import", "bare", "--from=stock", "--git", fork.root, "upstream..HEAD")
    words = ["import", "mine", "--replace", "--from=more", "--git", fork.root, "upstream..HEAD"]
    assert "which is built on it" in patch(*words, status=2)
    names = 'lib: map (name: map baseNameOf (lib.arm name).patches) [ "more" "default+mine+more" "bare" ]'
    more, joined, bare = type(flake)(checkout.root).evaluate("lib", names)
    assert more == joined == [*dict(series), "more-01-change-the-module.patch"]
    assert len(bare) == len(more)  # stock lacks the port's patches, so they are this arm's own
