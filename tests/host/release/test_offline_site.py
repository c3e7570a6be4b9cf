"""The steps of docs/operate/offline.md, with a bare Python and no network but loopback."""

import json
import subprocess
import sys
from pathlib import Path

from tests.host.release.site import opened
from tests.support.commands import kiln

STEPS = """
    (cd kit && sha256sum --check --quiet SHA256SUMS)
    kiln() { "$PYTHON" -S kit/kiln "$@"; }
    kiln --help > /dev/null
    kiln policy prod --signer ours.pub > /dev/null
    kiln verify a.tar --key ours.pub > /dev/null
    kiln pin prod "$(kiln import a.tar "$REPO" --key ours.pub)" > /dev/null
    kiln pin prod "$(kiln import b.tar "$REPO" --key ours.pub)" > /dev/null
    kiln rollback prod > /dev/null
    kiln render prod --format compose > compose.yaml
    kiln verify prod --json
"""


def test_a_kit_imports_verifies_pins_and_rolls_back_with_nothing_installed(tmp_path, monkeypatch):
    with opened(tmp_path, monkeypatch) as site:
        private, _ = site.key("ours")
        a, b = site.push("a", "--sign", private), site.push("b", "--sign", private)
        kiln("export", a, tmp_path / "a.tar")
        kiln("export", b, tmp_path / "b.tar", "--base", a)
        kiln("kit", tmp_path / "kit", "--python", "{}.{}".format(*sys.version_info))
        # -S hides every installed package. Anything bound for another host would go to this dead proxy.
        bare = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(tmp_path / "home"),
            "PYTHON": str(Path(sys.executable).resolve()),
        }
        bare |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:1")
        bare["REPO"] = f"{site.registry.host}/site"
        done = subprocess.run(
            ["sh", "-ec", STEPS], cwd=tmp_path, env=bare, capture_output=True, text=True, check=False
        )
    assert done.returncode == 0, done.stderr
    verified = json.loads(done.stdout)
    assert (verified["digest"], len(verified["signers"])) == (a.partition("@")[2], 1)
    assert verified["digest"] in (tmp_path / "compose.yaml").read_text()
    assert not (tmp_path / "home/.cache").exists()
