"""What belongs to no one command: help, the version, completion and errors."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kiln import cli
from kiln.build import places, version
from kiln.cli import _parser
from tests.support.commands import kiln, refused
from tests.support.ledgers import entry, write

ROOT = Path(__file__).parents[2]
LEDGER = str(ROOT / "tests/samples/ledger-1.jsonl")


def test_help_lists_each_command_once_under_its_job():
    sections = {
        part.partition(":")[0]: re.findall(r"^  (\S+)", part, re.M)
        for part in kiln("--help").out.split("\n\n")
    }
    assert sorted(name for names in sections.values() for name in names) == sorted(_parser.commands())
    for group, command in (("build", "build"), ("release", "rollback"), ("gate", "promote")):
        assert command in sections[_parser.GROUPS[group]]
    assert sections[_parser.GROUPS["other"]] == ["completion"]


def test_a_misspelt_command_gets_a_suggestion():
    assert "did you mean rollback?" in refused("rolback", "prod", status=2)
    assert "COMMAND" in refused(status=2)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["status", "prod", "\x1b[2J"], 2),
        (["status", "prod", "--ledger", "/no/\x1b[2J"], 1),
        (["verify", "/\x1b[2J"], 1),
    ],
)
def test_an_error_passes_no_escape_byte_on(words, status):
    message = refused(*words, status=status)
    assert "\\x1b[2J" in message
    assert "\x1b" not in message


def test_the_version_is_the_projects():
    number = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert kiln("--version").out.startswith(f"kiln {number} (revision ")


def test_a_stamped_copy_knows_its_version_with_no_git_and_no_metadata(tmp_path, monkeypatch):
    installed = tmp_path / "installed"
    (installed / "flake").mkdir(parents=True)
    (installed / "flake/revision.json").write_text('{"revision": "1a2b3c4", "dirty": true}')
    monkeypatch.setattr(places, "PACKAGE", installed)
    version.write(tmp_path)
    monkeypatch.setattr(places, "PACKAGE", tmp_path)
    shutil.rmtree(installed)
    assert kiln("--version").out.endswith("(revision 1a2b3c4, with uncommitted changes)\n")


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["roll"], ["rollback"]),
        (["--v"], ["--version"]),
        (["push", "--si"], ["--sign"]),
        (["render", "prod", "--format", "c"], ["compose"]),
        (["render", "prod", "--format", "=", "c"], ["compose"]),
        (["patch", "ed"], ["edit"]),
        (["rollback", "--ledger", LEDGER, "pr"], ["prod"]),
        (["rollback", "--ledger", "/no/ledger", ""], []),
        (["import", ""], []),
        (["nonsense", ""], []),
    ],
)
def test_completion_offers_what_may_come_next(words, offered):
    assert kiln("completion", "bash", "--words", *words).out.split() == offered


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_through_the_printed_script(tmp_path):
    program = tmp_path / "a folder/kiln"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m kiln "$@"\n')
    program.chmod(0o755)
    script = 'eval "$("$0" completion bash)"; COMP_WORDS=("$0" push --si); COMP_CWORD=2; '
    script += '_kiln "$0"; echo "${COMPREPLY[@]}"'
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(["bash", "-c", script, program], env=env) == b"--sign\n"


def run_apart(program, *words, **env):
    source = str(Path(cli.__file__).parents[2])
    start = f"import sys; from kiln.cli import main; main(); {program}"
    env = os.environ | {"PYTHONPATH": source, **env}
    return subprocess.run(
        [sys.executable, "-c", start, *words], env=env, capture_output=True, check=True
    ).stdout


def test_output_is_utf_8_in_any_locale(tmp_path):
    path = write(tmp_path / "releases.jsonl", entry("a", reason="修复"))
    words = ["render", "prod", "--format=compose", "--ledger", path]
    assert '"修复"' in run_apart("", *words, PYTHONIOENCODING="ascii").decode()


@pytest.mark.parametrize(
    ("words", "spared"),
    [(["status"], "kiln.release.oci.registry"), (["rollback", "--offline"], "kiln.release.verify")],
)
def test_the_commands_of_a_bad_hour_load_only_what_they_use(tmp_path, words, spared):
    path = write(tmp_path / "releases.jsonl", entry("a"), entry("b"))
    loaded = run_apart("print(*sys.modules)", *words, "prod", "--ledger", path).decode().split()
    assert {"kiln.release.ledger.ledger_file", spared, "kiln.deploy.render"} & set(loaded) == {
        "kiln.release.ledger.ledger_file"
    }
