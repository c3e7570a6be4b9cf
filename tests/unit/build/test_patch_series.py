"""The report, and the edit loop, through the command line and on tiny wheels."""

import difflib
import json
import shutil
import zipfile
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kiln.build import flake, patches, places
from kiln.build.patching import edit, folder
from kiln.build.patching.locate import locate
from kiln.build.patching.model import File
from kiln.build.patching.parse import parse
from kiln.build.patching.pinned import Pinned
from kiln.build.patching.write import diff
from kiln.cli import main
from kiln.errors import KilnError

SOURCE = "".join(f"setting_{number} = {number}\n" for number in range(1, 31))
EARLY = SOURCE.replace("= 5\n", "= 'five'\n")
LATE = EARLY.replace("= 15\n", "= 'fifteen'\n").replace("= 25\n", "= 'twenty-five'\n")
HEADER = "Why: a reason.\n\nDrop when: never.\n\n"


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    """A checkout with two patches of one file."""
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "patches").mkdir()
    early, late = (tmp_path / "patches" / f"{name}.patch" for name in ("early", "late"))
    for path, before, after in (early, SOURCE, EARLY), (late, EARLY, LATE):
        path.write_bytes(
            HEADER.encode()
            + diff({"vllm/x.py": File(before.encode())}.get, {"vllm/x.py": File(after.encode())})
        )
    wheel = tmp_path / "vllm.whl"
    monkeypatch.setattr(places, "flake", lambda: tmp_path)
    monkeypatch.setattr(patches, "series", lambda target: {"control": [early, late], "stock": [early]})
    with zipfile.ZipFile(other := tmp_path / "other.whl", "w") as files:
        files.writestr("other/y.py", SOURCE)
    monkeypatch.setattr(
        patches, "pinned", lambda *_: Pinned({"vllm": lambda: wheel, "an-other": lambda: other})
    )

    def pin(source, path="vllm/x.py"):
        with zipfile.ZipFile(wheel, "w") as files:
            files.writestr("vllm/__init__.py", "")
            if source is not None:
                files.writestr(path, source)

    def kiln(*words):
        status = main(["patch", *words])
        return status, "".join(capsys.readouterr())

    def verdicts():
        return {each.pop("patch"): each for each in json.loads(kiln("status", "--json")[1])["patches"]}

    pin(SOURCE)
    return SimpleNamespace(
        pin=pin, kiln=kiln, verdicts=verdicts, early=early, late=late, wheel=wheel, trees=tmp_path / ".edit"
    )


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_series_applies(project):
    assert project.kiln("status") == (0, "early.patch  applies\nlate.patch   applies\n")


def test_moved_patches_are_renumbered_and_come_back_unchanged(project):
    original = project.late.read_bytes()
    project.pin("import os\n" + SOURCE)
    assert project.verdicts()["late.patch"] == {"state": "applies", "moved": True, "where": []}
    assert project.kiln("status")[0] == 1
    assert project.kiln("refresh") == (0, "renumbered early.patch\nrenumbered late.patch\n")
    assert project.kiln("status")[0] == 0
    project.pin(SOURCE)
    project.kiln("refresh")
    assert project.late.read_bytes() == original


def test_a_patch_that_upstream_took(project):
    project.pin("import os\n" + EARLY)
    assert [each["state"] for each in project.verdicts().values()] == ["already upstream", "applies"]


@pytest.mark.parametrize(
    ("source", "where"),
    [
        (
            "import os\n" + SOURCE.replace("= 25\n", "= 0\n"),
            "vllm/x.py, hunk 2: line 26 is 'setting_25 = 0', expected 'setting_25 = 25'",
        ),
        (SOURCE.replace("= 15\n", "= 'fifteen'\n"), "vllm/x.py, hunk 1: already upstream"),
        (
            SOURCE.partition("setting_20")[0],
            "vllm/x.py, hunk 2: none of its distinctive lines is in the file",
        ),
        ("\n" + SOURCE * 2, "vllm/x.py, hunk 1: it fits in more than one place, at lines 14, 44"),
        (None, "vllm/x.py: there is no such file"),
    ],
    ids=["changed", "half-taken", "gone", "ambiguous", "no-file"],
)
def test_a_conflict_says_where(project, source, where):
    project.pin(source)
    verdict = project.verdicts()["late.patch"]
    assert (verdict["state"], verdict["where"][0]) == ("conflicts", where)


def test_code_that_went_to_another_file_is_found(project):
    project.pin(SOURCE, "vllm/y.py")
    where = project.verdicts()["early.patch"]["where"]
    assert where == ["vllm/x.py: there is no such file; its lines are in vllm/y.py"]


def test_saving_an_untouched_tree_changes_nothing(project):
    original = project.late.read_bytes()
    project.kiln("edit", "late")
    (project.trees / "late/vllm/.x.py.swp").write_bytes(b"\0")
    assert (project.trees / "late/vllm/x.py").read_text() == LATE
    assert project.kiln("save", "patches/late.patch")[0] == 0
    assert project.late.read_bytes() == original


def test_an_edit_is_written_back_and_later_patches_follow(project):
    project.kiln("edit", "early")
    rewrite(project.trees / "early/vllm/x.py", "'five'\n", "'five'\nadded = True\n")
    (project.trees / "early/vllm/new.py").write_text("new = 1\n")
    status, output = project.kiln("save", "early")
    assert (status, "renumbered late.patch" in output) == (0, True)
    assert project.kiln("status")[0] == 0
    project.kiln("edit", "late")
    assert (project.trees / "late/vllm/x.py").read_text() == LATE.replace(
        "'five'\n", "'five'\nadded = True\n"
    )
    assert (project.trees / "late/vllm/new.py").read_text() == "new = 1\n"


def test_any_kind_of_change_to_any_package_is_saved_and_comes_back(project):
    tree = project.trees / "late"
    project.kiln("edit", "late", "--with", "other")
    (tree / "vllm/x.py").unlink()
    (tree / "vllm/table.bin").write_bytes(b"\0")
    (tree / "vllm/link").symlink_to("table.bin")
    (tree / "other/y.py").chmod(0o755)
    assert project.kiln("save", "late")[0] == 0
    saved = {path: folder.read(tree, path) for path in folder.paths(tree)}
    shutil.rmtree(tree)
    project.kiln("edit", "late")
    assert {path: folder.read(tree, path) for path in folder.paths(tree)} == saved


def test_a_conflict_is_mended_in_the_tree(project):
    project.pin(SOURCE.replace("= 25\n", "= 0\n"))
    assert "hunk 2: line 25" in project.kiln("edit", "late")[1]
    rewrite(project.trees / "late/vllm/x.py", "= 0\n", "= 'twenty-five'\n")
    original, rejects = project.late.read_text(), project.trees / "late/conflicts.rej"
    assert "saving would drop the hunks" in project.kiln("save", "late")[1]
    assert project.late.read_text() == original
    assert original in rejects.read_text()
    rejects.unlink()
    assert project.kiln("save", "late")[0] == 0
    assert "+setting_15 = 'fifteen'\n" in project.late.read_text()


def test_a_new_patch_needs_its_header(project):
    project.kiln("edit", "new")
    rewrite(project.trees / "new/vllm/x.py", "= 1\n", "= 'one'\n")
    assert "needs a paragraph that starts with 'Why:'" in project.kiln("save", "new")[1]
    (project.trees / "new/header.txt").write_text(HEADER)
    assert project.kiln("save", "new")[0] == 0
    assert project.late.with_name("new.patch").read_text().startswith(HEADER + "--- a/vllm/x.py\n")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda project: project.pin("import os\n" + SOURCE), "has changed since"),
        (lambda project: rewrite(project.early, "five", "cinq"), "has changed since"),
        (
            lambda project: shutil.copytree(project.trees / "late/vllm", project.trees / "late/other"),
            "--with other",
        ),
        (lambda project: (project.trees / "late/new.py").write_text("new = 1\n"), "new.py is outside what"),
        (lambda project: (project.trees / "late/vllm/x.py").write_text(EARLY), "holds no change"),
        (lambda project: rewrite(project.late, "fifteen", "quinze"), "late.patch has changed since"),
        (lambda project: project.wheel.write_text("not a zip"), "cannot be read as a wheel"),
    ],
)
def test_a_save_that_would_lose_something_is_refused(project, spoil, message):
    project.kiln("edit", "late")
    spoil(project)
    original = project.late.read_bytes()
    status, output = project.kiln("save", "late")
    assert (status, message in output, project.late.read_bytes()) == (1, True, original)


def test_a_build_waits_for_an_edit_to_be_saved(project, tmp_path):
    project.kiln("edit", "late")
    (project.trees / "late/vllm/.x.py.swp").touch()
    edit.require_saved(tmp_path)
    rewrite(project.trees / "late/vllm/x.py", "= 1\n", "= 2\n")
    with pytest.raises(KilnError, match="kiln patch save late"):
        flake.Flake(tmp_path).require_current()
    assert project.kiln("save", "late")[0] == 0
    edit.require_saved(tmp_path)


FEW_LINES = st.lists(st.sampled_from([b"a\n", b"b\n", b"\n"]), min_size=1, max_size=30)


@given(FEW_LINES, st.data())
def test_no_hunk_is_taken_for_upstreams_in_the_file_that_it_was_made_from(lines, data):
    at = data.draw(st.integers(0, len(lines)))
    edited = lines[:at] + data.draw(FEW_LINES)[:2] + lines[at + data.draw(st.integers(0, 1)) :]
    assume(edited != lines)
    text = b"".join(difflib.diff_bytes(difflib.unified_diff, lines, edited, b"a/x", b"b/x"))
    placement = locate(parse("x", text), {"x": File(b"".join(lines))}.get)
    assert (placement.present, placement.files) == ([], {"x": File(b"".join(edited))})


def test_one_more_of_several_equal_lines_is_added_and_one_at_the_end_only_once():
    def placed(hunk, text):
        return locate(parse("x", b"--- a/x\n+++ b/x\n" + hunk), {"x": File(text)}.get)

    assert placed(b"@@ -2,2 +2,3 @@\n a\n+a\n a\n", b"a\n" * 5).files == {"x": File(b"a\n" * 6)}
    assert placed(b"@@ -1,1 +1,2 @@\n a\n+b\n", b"a\nb\n").present == ["x, hunk 1"]


def test_an_open_tree_is_never_overwritten(project):
    project.kiln("edit", "late")
    (project.trees / "late/vllm/x.py").write_text("my work\n")
    assert "is already open" in project.kiln("edit", "late")[1]
    assert (project.trees / "late/vllm/x.py").read_text() == "my work\n"


def test_a_name_cannot_leave_the_patches_folder(project):
    assert project.kiln("edit", "../flake")[0] == 2
