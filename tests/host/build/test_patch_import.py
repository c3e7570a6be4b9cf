"""Every kind of change, as real git and diff write it: imported, and laid into a layer as it stands."""

import os
import shutil
import subprocess
import zipfile
from types import SimpleNamespace

import pytest

from kiln.build import patches, places
from kiln.build.builders import patch_layer, tree_layer, unpack
from kiln.build.builders.places import SITE_PACKAGES
from kiln.build.patching import folder
from kiln.build.patching.model import File
from kiln.build.patching.pinned import Pinned
from kiln.build.patching.write import diff
from kiln.errors import KilnError
from tests.support.commands import kiln, refused, report
from tests.support.fork import Repository


def lines(word):
    return "".join(f"{word}_{number} = {number}\n" for number in range(1, 31))


WHEELS = {
    "vllm": {
        "vllm/__init__.py": "",
        "vllm/x.py": lines("setting"),
        "vllm/old name.py": lines("old"),
        "vllm/gone/__init__.py": "",
        "vllm/gone/y.py": lines("gone"),
        "vllm/dos.txt": "one\r\ntwo\r\n",
        "vllm/table.bin": "\0" + lines("row") * 20,
    },
    "an-other": {"other/z.py": lines("other")},
}
UPSTREAM = {path: text for files in WHEELS.values() for path, text in files.items()}
KILNS_LINE = "import kiln\n"


def to_link(repository, name, target):
    (repository.root / name).unlink(missing_ok=True)
    (repository.root / name).symlink_to(target)


def rename_and_edit(repository):
    repository.git("mv", "vllm/old name.py", "vllm/new name.py")
    repository.edit("vllm/new name.py", "= 9\n", "= 'nine'\n")


def copy_and_edit_the_original(repository):
    repository.write("vllm/y.py", lines("old"))
    repository.edit("vllm/old name.py", "= 9\n", "= 'nine'\n")


KINDS = {
    "edit": lambda repository: repository.edit("vllm/x.py", "= 20\n", "= 'twenty'\n"),
    "another package": lambda repository: repository.edit("other/z.py", "= 20\n", "= 0\n"),
    "deletion": lambda repository: repository.git("rm", "-q", "vllm/gone/y.py"),
    "deleted package": lambda repository: repository.git("rm", "-rq", "vllm/gone"),
    "rename with a space": lambda repository: repository.git("mv", "vllm/old name.py", "vllm/new name.py"),
    "rename and edit": rename_and_edit,
    "copy": copy_and_edit_the_original,
    "empty file": lambda repository: repository.write("vllm/new b/__init__.py", ""),
    "emptied file": lambda repository: repository.write("vllm/gone/y.py", ""),
    "mode": lambda repository: (repository.root / "vllm/x.py").chmod(0o755),
    "link": lambda repository: to_link(repository, "vllm/alias.py", "x.py"),
    "file to link": lambda repository: to_link(repository, "vllm/old name.py", "x.py"),
    "accent": lambda repository: repository.write("vllm/café.json", "{}\n"),
    "odd name": lambda repository: repository.write('vllm/a "b"\t$c\\\n.txt', "no last line feed"),
    "new binary": lambda repository: repository.write("vllm/new.bin", bytes(range(256))),
    "binary delta": lambda repository: repository.edit("vllm/table.bin", "row_9 ", "row_nine "),
    "crlf": lambda repository: repository.write("vllm/dos.txt", "one\r\n2\r\n"),
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A checkout whose one patch adds a first line to x.py, its wheels, and a fork of what they hold."""
    root, wheels = tmp_path / "kiln", {name: tmp_path / f"{name}.whl" for name in WHEELS}
    for name, files in WHEELS.items():
        with zipfile.ZipFile(wheels[name], "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)

    def pinned(*_):
        return Pinned({name: lambda path=path: path for name, path in wheels.items()})

    checkout, fork = Repository(root), Repository(tmp_path / "fork")
    checkout.write("pyproject.toml", "")
    checkout.write("overlays/control.nix", "final: prev: { }\n")
    own = {"vllm/x.py": File((KILNS_LINE + lines("setting")).encode())}
    checkout.write("patches/own.patch", diff(pinned().read, own))
    monkeypatch.setattr(places, "flake", lambda: root)
    monkeypatch.setattr(patches, "series", lambda target: {"control": [root / "patches/own.patch"]})
    monkeypatch.setattr(patches, "pinned", pinned)
    for path, text in UPSTREAM.items():
        fork.write(path, text)
    fork.commit("upstream")
    fork.git("tag", "upstream")
    shutil.copytree(fork.root, tmp_path / "a", ignore=shutil.ignore_patterns(".git"))
    return SimpleNamespace(root=root, checkout=checkout, fork=fork, wheels=wheels, scratch=tmp_path)


def contents(root):
    """Files, and folders too: an empty one would still import."""
    files = {path: folder.read(root, path) for path in folder.paths(root)}
    folders = {str(path.relative_to(root)): None for path in root.rglob("*") if path.is_dir()}
    return {
        path: file
        for path, file in (files | folders).items()
        if not {".git", "__pycache__"} & {*path.split("/")}
    }


def built(site, series, **settings):
    """site-packages, as the wheels' layer and the patches' layer leave it."""
    layers = [site.scratch / name for name in ("wheels-layer", "patches-layer")]
    trees = {SITE_PACKAGES: site.scratch / "a"}
    tree_layer.build({"name": "wheels", "trees": trees, "writable": [], "packages": None}, layers[0])
    spec = {
        "patches": [{"name": path.name, "path": path} for path in series],
        "wheels": [{"name": name, "path": path} for name, path in site.wheels.items()],
        "compileCsrc": False,
        "precompiledFlashinfer": True,
    }
    patch_layer.build(spec | settings, layers[1])
    unpack.build({"layers": [*layers, layers[1] / "api"]}, site.scratch / "image")
    return site.scratch / "image" / SITE_PACKAGES


def saved(site, data, name="saved.patch"):
    (site.scratch / name).write_bytes(data)
    return site.scratch / name


def plain_diff(site, *options, zone="UTC"):
    shutil.copytree(site.fork.root, site.scratch / "b", ignore=shutil.ignore_patterns(".git"))
    command, env = ["diff", *options, "a", "b"], os.environ | {"TZ": zone, "LC_ALL": "C"}
    return saved(site, subprocess.run(command, cwd=site.scratch, env=env, capture_output=True).stdout)


def as_range(site):
    return ["--git", site.fork.root, "upstream..HEAD"]


def as_mails(site):
    site.fork.git("format-patch", "--cover-letter", "--output-directory", site.scratch / "mails", "upstream")
    return sorted((site.scratch / "mails").iterdir())


def as_one_mailbox(site):
    signature = "--signature=Regards,\n- the serving team\n+1 555 0100"
    return [saved(site, site.fork.git("format-patch", "--stdout", "-C", signature, "upstream"))]


def as_a_pull_request(site):
    return [saved(site, site.fork.git("diff", "--binary", "upstream...HEAD"))]


def with_no_prefix(site):
    return [
        saved(site, site.fork.git("-c", "core.quotepath=off", "diff", "--binary", "--no-prefix", "upstream"))
    ]


def imported(site, *words):
    written = report("patch", "import", "mine", *words)["written"]
    return [site.root / "patches/own.patch", *(site.root / path for path in written[:-1])]


def expected(site):
    site.fork.write("vllm/x.py", KILNS_LINE + (site.fork.root / "vllm/x.py").read_text())
    return contents(site.fork.root)


@pytest.mark.parametrize("form", [as_range, as_mails, as_one_mailbox, as_a_pull_request, with_no_prefix])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_imported_from_each_form(site, kind, form):
    KINDS[kind](site.fork)
    site.fork.commit(f"A {kind}\n\n- a list\n--- a/quoted.py\n+++ b/quoted.py\n@@ -1 +1 @@\n-x\n+y")
    site.fork.edit("vllm/x.py", "= 10\n", "= 'ten'\n")
    site.fork.commit("A second commit")
    assert contents(built(site, imported(site, *form(site)))) == expected(site)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_builds_from_gits_own_mailbox_with_no_import(site, kind):
    KINDS[kind](site.fork)
    site.fork.commit(kind)
    site.fork.edit("vllm/x.py", "= 21\n", "= 'twenty-one'\n")
    site.fork.commit("A second commit\n\n- with a list")
    assert contents(built(site, as_one_mailbox(site))) == contents(site.fork.root)


@pytest.mark.parametrize("kind", KINDS)
def test_git_applies_what_import_writes(site, kind):
    KINDS[kind](site.fork)
    site.fork.commit(kind)
    again = Repository(shutil.copytree(site.scratch / "a", site.scratch / "again"))
    for patch in imported(site, *as_range(site)):
        again.git("apply", "--unidiff-zero", "--whitespace=nowarn", patch)
    assert contents(again.root) == expected(site)


def test_a_deleted_source_takes_its_bytecode_along(site):
    KINDS["deletion"](site.fork)
    site.fork.commit("Delete")
    assert [path.name[:2] for path in built(site, as_one_mailbox(site)).glob("vllm/gone/__pycache__/*")] == [
        "__"
    ]


@pytest.mark.parametrize("zone", ["UTC", "PST8", "IST-5:30"])
def test_diff_nru_deletes_and_adds(site, zone):
    for kind in ("edit", "deletion", "accent", "odd name"):
        KINDS[kind](site.fork)
    assert contents(built(site, [plain_diff(site, "-Nru", zone=zone)])) == contents(site.fork.root)


@pytest.mark.parametrize(
    "kinds", [["accent"], ["accent", "edit"], ["edit", "link"], ["binary delta", "edit"]]
)
def test_what_plain_diff_leaves_out_is_refused(site, kinds):
    for kind in kinds:
        KINDS[kind](site.fork)
    patch = plain_diff(site, "-ru")
    with pytest.raises(KilnError, match=r"diff left out a change \('(Only in b/vllm: |Binary files)"):
        built(site, [patch])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("csrc/new.cu", "csrc/new.cu, which has to be compiled; add `compileCsrc = true;`"),
        ("flashinfer/data/csrc/new.cu", "the precompiled FlashInfer modules would not follow"),
        ("vllm/_C.abi3.so", "the library vllm/_C.abi3.so"),
    ],
)
def test_a_change_that_would_not_run_stops_the_build(site, path, message):
    site.fork.write(path, "new\n")
    site.fork.commit("Add")
    with pytest.raises(KilnError, match=message):
        built(site, as_one_mailbox(site))


def test_what_is_left_out_is_said_and_the_rest_is_ready_for_the_flake(site):
    for path in (
        "tests/test_x.py",
        "docs/x.md",
        "csrc/rocm/a.cu",
        "requirements/cuda.txt",
        "vllm/b.py",
        "Makefile",
    ):
        site.fork.write(path, f"{path}\n")
    site.fork.write("docs/plot.png", b"\0")
    site.fork.write("csrc/new.cu", "// new\n")
    site.fork.write("src/other/new.py", "new = 1\n")
    site.fork.commit("Add")
    pull_request = saved(site, site.fork.git("diff", "upstream"), "1234.diff")  # with no binary contents
    shown = " ".join(kiln("patch", "import", "mine", pull_request, "--exclude", "vllm/b.*").out.split())
    for part in (
        "To be compiled: csrc/new.cu",
        "Left out (tests and docs): docs/plot.png docs/x.md tests/test_x.py",
        "Left out (for other hardware): csrc/rocm/a.cu",
        "wanted.toml): requirements/cuda.txt",
        "Left out (excluded): vllm/b.py",
        "Left out (no part of the image): Makefile",
    ):
        assert part in shown
    assert site.checkout.git("ls-files").split() == [b"overlays/mine.nix", b"patches/mine-01-1234.patch"]
    assert "compileCsrc = true;" in (site.root / "overlays/mine.nix").read_text()
    assert (
        built(site, [site.root / "patches/mine-01-1234.patch"], compileCsrc=True) / "other/new.py"
    ).exists()


def test_files_move_into_and_out_of_the_tests(site):
    site.fork.write("tests/helper.py", lines("helper"))
    site.fork.commit("Add a helper")
    site.fork.git("mv", "tests/helper.py", "vllm/helper.py")
    site.fork.git("mv", "vllm/old name.py", "tests/old.py")
    site.fork.commit("Swap")
    assert "--no-renames" in refused("patch", "import", "mine", *as_one_mailbox(site))
    series = imported(site, *as_range(site))
    shutil.rmtree(site.fork.root / "tests")
    assert contents(built(site, series)) == expected(site)


def test_a_range_with_a_merge_becomes_one_patch(site):
    site.fork.git("checkout", "-qb", "side")
    KINDS["accent"](site.fork)
    site.fork.commit("On the side")
    site.fork.git("checkout", "-q", "main")
    KINDS["edit"](site.fork)
    site.fork.commit("On main")
    site.fork.git("merge", "-q", "--no-edit", "side")
    series = imported(site, *as_range(site))
    assert (len(series), contents(built(site, series))) == (2, expected(site))


def test_an_arm_is_imported_again_only_when_asked_and_keeps_its_settings(site):
    KINDS["edit"](site.fork)
    site.fork.commit('First "${try}"')
    kiln("patch", "import", "mine", *as_range(site))
    site.checkout.edit("overlays/mine.nix", "}\n", "  kernels = [ ];\n}\n")
    site.fork.git("commit", "--amend", "-qm", "Second try")
    assert "--replace" in refused("patch", "import", "mine", *as_range(site))
    kiln("patch", "import", "mine", "--replace", *as_range(site))
    assert sorted(path.name for path in (site.root / "patches").iterdir()) == [
        "mine-01-second-try.patch",
        "own.patch",
    ]
    assert "kernels = [ ];" in (site.root / "overlays/mine.nix").read_text()
    assert "was not imported" in refused("patch", "import", "control", "--replace", *as_range(site))


def test_another_targets_patch_does_not_become_the_arms_own(site):
    KINDS["edit"](site.fork)
    site.fork.commit("Theirs\n\nWhy: a reason.\n\nKiln-Patch: theirs.patch")
    theirs = imported(site, *as_range(site))[-1]
    before = theirs.read_bytes()
    (site.root / "overlays/mine.nix").unlink()  # so that it is a patch which no arm of this target lists
    imported(site, *as_range(site))
    site.fork.git("commit", "--amend", "-qm", "Second try")
    imported(site, "--replace", *as_range(site))
    assert (theirs.name, theirs.read_bytes()) == ("theirs.patch", before)


def test_a_clash_with_one_of_kilns_patches_names_it_and_the_way_out(site):
    site.fork.write("vllm/x.py", "import fork\n" + lines("setting"))
    site.fork.commit("Import first")
    message = refused("patch", "import", "mine", *as_range(site))
    assert "'Import first' and kiln's own change the same lines of vllm/x.py" in message
    assert "has no patch theirs" in refused(
        "patch", "import", "mine", "--without=theirs", *as_range(site), status=2
    )
    series = imported(site, "--without=own", *as_range(site))
    assert contents(built(site, series[1:])) == contents(site.fork.root)
    assert '"own.patch"' in (site.root / "overlays/mine.nix").read_text()


@pytest.mark.parametrize(
    ("path", "commits", "message", "status"),
    [
        ("rust/src/main.rs", "upstream..HEAD", "rust/src/main.rs, and kiln does not compile Rust", 1),
        ("docs/x.md", "upstream..HEAD", "changes nothing in the image (docs/x.md: tests and docs)", 1),
        ("vllm/x.py", "HEAD~..HEAD~", "holds no commit", 1),
        ("vllm/x.py", "HEAD..other", "does not apply to the pinned packages:\n    vllm/x.py, hunk 1", 1),
        ("vllm/x.py", "nowhere..HEAD", "cannot read nowhere..HEAD", 1),
        ("vllm/x.py", "HEAD", "write BASE..HEAD", 2),
    ],
)
def test_an_import_that_fails_says_why_and_writes_nothing(site, path, commits, message, status):
    site.fork.write(path, "a newer vLLM\n")
    site.fork.commit("Add")
    site.fork.git("checkout", "-qb", "other")
    site.fork.write(path, "the fork\n")
    site.fork.commit("Change")
    site.fork.git("checkout", "-q", "main")
    before = contents(site.root)
    assert message in refused("patch", "import", "mine", "--git", site.fork.root, commits, status=status)
    assert contents(site.root) == before


def test_what_an_import_may_have_missed_is_said(site):
    for kind in ("edit", "another package", "accent"):
        KINDS[kind](site.fork)
    site.fork.commit("Three files")
    mail = as_one_mailbox(site)[0].read_bytes()
    cut = saved(site, mail[: mail.rindex(b"diff --git")])
    assert "changes 3 files, but" in kiln("patch", "import", "cut", cut).err
    encoded = saved(
        site, mail.replace(b"\nSubject:", b"\nContent-Transfer-Encoding: quoted-printable\nSubject:")
    )
    assert "git am" in refused("patch", "import", "encoded", encoded)
    KINDS["crlf"](site.fork)
    done = kiln("patch", "import", "mine", *as_range(site), "--exclude=./other/", "--exclude=vlm")
    assert "(excluded):\n    other/z.py" in done.out
    assert done.err.count("warning") == 2
    assert "--exclude vlm names no file" in done.err
    assert "not committed are left out, such as that to vllm/dos.txt" in done.err
