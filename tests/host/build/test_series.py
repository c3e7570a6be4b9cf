"""The checkout's own series, against the wheel that it pins."""

import pytest

from kiln.build import patches, places
from kiln.build.patching import edit, report
from kiln.build.patching.parse import parse
from tests.host.build.checkout import Checkout

PATCHES = sorted((places.flake() / "patches").glob("*.patch"))


def test_every_patch_is_in_an_arm_and_applies(flake):
    series = {
        f"{target} {arm}": own for target in flake.targets() for arm, own in patches.series(target).items()
    }
    verdicts = report.report(series, patches.pinned(places.locks()))
    assert {verdict.patch: verdict.builds for verdict in verdicts} == {path.name: True for path in PATCHES}


def test_a_patch_in_its_features_folder_is_judged_and_edited_there(flake, tmp_path):
    checkout, moved = (
        Checkout(flake, tmp_path / "kiln"),
        "src/kiln_vllm/features/sparse_decode/sparse-decode.patch",
    )
    checkout.git("mv", "patches/sparse-decode.patch", moved)
    assert checkout.kiln("patch", "status").returncode == 0
    assert checkout.kiln("patch", "edit", "sparse-decode").returncode == 0
    checkout.edit(".edit/sparse-decode/header.txt", "Why:", "Why: in short,")
    assert checkout.kiln("patch", "save", "sparse-decode").returncode == 0
    assert "Why: in short," in (checkout.root / moved).read_text()


@pytest.mark.parametrize("path", PATCHES, ids=lambda path: path.stem)
def test_the_header_says_why_and_when_to_drop_it(path):
    assert edit.missing_paragraphs(parse(path.name, path.read_bytes()).header) == []
