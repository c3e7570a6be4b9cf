"""An upgrade's journal and its list of kernels. tests/host/build/test_upgrade.py runs the command."""

import shutil
from pathlib import Path

import pytest

from kiln.build import places
from kiln.build.pins import lockfile
from kiln.build.upgrading import journal, kernels
from kiln.errors import KilnError
from kiln_vllm.jit import kernel_list

ROOT = Path(__file__).parents[3]


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("nix/locks/wheels.json", kernels.LIST):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copyfile(ROOT / name, tmp_path / name)
    monkeypatch.setattr(places, "flake", lambda: tmp_path)
    monkeypatch.setenv("KILN_CACHE", str(tmp_path / "cache"))
    return tmp_path


def test_a_list_keeps_what_compiles_gains_what_is_used_and_goes_on_after_a_failed_run(root, monkeypatch):
    path, served = root / kernels.LIST, []
    versions, old = kernel_list.parse(path.read_bytes(), "")
    path.write_text(stale := kernel_list.write(versions | {"vllm": "0.1"}, old))

    def serve(image, ranks, work):
        served.append((image.name, ranks))
        if len(served) == 2:
            raise KilnError("the server failed")
        made_with, listed = kernel_list.parse((work / "out/list.json").read_bytes(), "")
        new = kernel_list.Variant("triton", "vllm.new:kernel", {"ranks": f"={ranks}"})
        (work / "out/list.json").write_text(kernel_list.write(made_with, [*listed, new]))

    monkeypatch.setattr(kernels, "_images", lambda arms, work: (list(map(Path, arms)), {old[0].label}))
    monkeypatch.setattr(kernels, "_serve", serve)
    with pytest.raises(KilnError, match="the server failed"):
        kernels.relist(["default"])
    assert (path.read_text(), kernels.is_current()) == (stale, False)
    moved = kernels.relist(["default"])
    assert served == [("default", 4), ("default", 1), ("default", 1)]
    assert (len(moved["added"]), moved["dropped"]) == (2, [old[0].label])
    made_with, listed = kernel_list.parse(path.read_bytes(), "")
    assert made_with.items() <= set(lockfile.versions(root / "nix/locks/wheels.json"))
    assert len(listed) == len(old) + 1


def test_a_finished_upgrade_is_undone_unless_that_would_undo_later_work(root):
    before = (root / kernels.LIST).read_bytes()
    with journal.opened(root) as opened:
        opened.begin(progress := journal.Progress("1", "2", None))
        (root / kernels.LIST).write_text("upgraded")
        progress.finished = opened.stamp()
        opened.write(progress)
        (later := root / "targets/later.nix").touch()
        with pytest.raises(KilnError, match="changed since the upgrade ended"):
            opened.undo()
        later.unlink()
        assert opened.undo()[0] == [kernels.LIST]
        assert ((root / kernels.LIST).read_bytes(), opened.read()) == (before, None)


def test_the_journal_of_version_1_opens(root):
    (root / ".upgrade/before").mkdir(parents=True)
    shutil.copyfile(ROOT / "tests/samples/upgrade-1.json", root / ".upgrade/before/progress.json")
    progress = journal.Journal(root).read()
    assert (progress.old, progress.asked, progress.locked) == ("0.35.0", "0.36.0", True)
