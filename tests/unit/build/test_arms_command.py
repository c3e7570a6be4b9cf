import json

from kiln.build import places
from kiln.cli import main


def test_each_overlay_is_listed_with_its_first_comment(tmp_path, monkeypatch, capsys):
    (tmp_path / "overlays").mkdir()
    (tmp_path / "overlays/fast.nix").write_text("# Control, but fast.\n# More.\nfinal: prev: { }\n")
    (tmp_path / "overlays/mute.nix").write_text("final: prev: { }\n")
    monkeypatch.setattr(places, "flake", lambda: tmp_path)
    assert main(["arms"]) == 0
    assert capsys.readouterr().out == "fast  Control, but fast.\nmute\n"
    assert main(["arms", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["arms"][0] == {"name": "fast", "summary": "Control, but fast."}
