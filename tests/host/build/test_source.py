"""The copy of a flake that Nix reads is what plain `nix build` would read."""

import pytest

from kiln.build import own_flake, source
from tests.host.build.checkout import Checkout

LINKS = {"site/to-a-file": "result-cache.json", "site/to-the-image": "/opt/absent", "site/to-a-folder": "."}


@pytest.mark.parametrize("in_git", [True, False])
def test_a_layers_links_stay_links_and_no_file_is_dropped(tmp_path, in_git):
    root, copy = tmp_path / "flake", tmp_path / "copy"
    (root / "site").mkdir(parents=True)
    (tmp_path / "secret").write_text("of this host")
    links = LINKS | {"site/to-this-host": str(tmp_path / "secret")}
    for name in ("flake.nix", "site/result-cache.json"):
        (root / name).write_text("{ }")
    for name, target in links.items():
        (root / name).symlink_to(target)
    if in_git:
        Checkout.of(root)
    own_flake._copy(root, copy)
    assert {name: str((copy / name).readlink()) for name in links} == links
    assert (copy / "site/result-cache.json").read_text() == "{ }"


def test_a_features_new_module_that_git_does_not_track_is_named(tmp_path, capsys):
    (feature := tmp_path / "kiln/src/kiln_vllm/features/mine").mkdir(parents=True)
    (feature / "__init__.py").touch()
    Checkout.of(tmp_path / "kiln")
    (feature / "new.py").touch()
    source.copy_flake(tmp_path / "kiln", tmp_path / "copy")
    assert "`git add` them: src/kiln_vllm/features/mine/new.py" in capsys.readouterr().err
