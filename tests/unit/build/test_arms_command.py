import json

import pytest

from kiln.build import places
from kiln.cli import main
from tests.support.commands import refused


def test_each_overlay_is_listed_with_its_first_comment(tmp_path, monkeypatch, capsys):
    (tmp_path / "overlays").mkdir()
    (tmp_path / "overlays/fast.nix").write_text("# Control, but fast.\n# More.\nfinal: prev: { }\n")
    (tmp_path / "overlays/mute.nix").write_text("final: prev: { }\n")
    monkeypatch.setattr(places, "flake", lambda: tmp_path)
    assert main(["arms"]) == 0
    assert capsys.readouterr().out == "fast  Control, but fast.\nmute\n"
    assert main(["arms", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["arms"][0] == {"name": "fast", "summary": "Control, but fast."}


@pytest.mark.parametrize(
    ("text", "cause"), [("summary = unquoted", "Invalid value"), ("", "lacks 'summary'")]
)
def test_a_slip_in_a_features_manifest_is_named(tmp_path, monkeypatch, text, cause):
    (manifest := tmp_path / "kiln_vllm/features/mine/feature.toml").parent.mkdir(parents=True)
    manifest.write_text(text)
    monkeypatch.setattr(places, "PACKAGE", tmp_path / "kiln")
    said = refused("features")
    assert str(manifest) in said and cause in said
