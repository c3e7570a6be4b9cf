"""What a Nix user types at a flake, with no network."""

import json
import subprocess
from pathlib import Path

import pytest

from kiln.build.setup import nix
from tests.host.build.checkout import Checkout


@pytest.fixture(scope="module")
def checkout(flake, tmp_path_factory):
    flake.set_up()
    return Checkout(flake, tmp_path_factory.mktemp("flake") / "kiln")


@pytest.fixture
def typed(tmp_path):
    # `nix develop` looks nixpkgs up, for a bash with line editing.
    (registry := tmp_path / "registry.json").write_text('{"version": 2, "flakes": []}')
    env = nix.environment()
    env["NIX_CONFIG"] += f"\nflake-registry = {registry}\nsubstituters ="

    def run(folder, *words, status=0):
        done = subprocess.run(["nix", *map(str, words)], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_the_shell_has_the_pinned_tools_and_leaves_the_hosts_programs_working(checkout, typed):
    script = """
        set -e
        type -P python3 pytest mypy ruff
        "$(python3 -c 'import sys; print(sys.executable)')" -c 'import rattler, ssl, zstandard'
        mypy --version; ruff check --no-cache kiln; git status --short
        pytest -q -p no:cacheprovider tests/unit/test_target.py
    """
    said = typed(checkout.root, "develop", "--command", "bash", "-c", script).stdout.splitlines()
    assert [line.startswith("/nix/store/") for line in said[:4]] == [True] * 4
    assert " passed" in said[-1]


def test_the_formatter_mends_a_file(checkout, typed):
    (untidy := checkout.root / "untidy.py").write_text("a  =  'b'\n")
    typed(checkout.root, "fmt")
    assert untidy.read_text() == 'a = "b"\n'


def test_nix_run_is_the_command_line_and_changes_nothing_in_the_store(checkout, typed):
    assert "control" in typed(checkout.root, "run", ".", "--", "arms").stdout
    assert "in a checkout" in typed(checkout.root, "run", ".", "--", "patch", "refresh", status=1).stderr
    program = typed(checkout.root, "eval", "--raw", ".#apps.x86_64-linux.default.program").stdout
    nix.run("nix-store", "--verify-path", Path(program).parent)


def test_the_template_builds_an_image_outside_the_checkout(checkout, typed, image, tmp_path):
    image()
    (folder := tmp_path / "site").mkdir()
    typed(folder, "flake", "init", "-t", checkout.root)
    site = Checkout.of(folder)
    site.edit("flake.nix", "file:///path/to/kiln", checkout.root.as_uri())
    digest = typed(folder, "run", ".#kiln", "--", "build", "--flake", ".").stdout.strip()
    (folder / "result").unlink()
    typed(folder, "build")
    record = site.result("record.json")
    assert (record["arm"], record["digest"]) == ("site", digest)
    assert "131072" in json.dumps(record["serve"]["args"])
