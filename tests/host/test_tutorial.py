"""The tutorial's commands, as they are printed."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from kiln.build import places
from kiln.cli import _parser
from tests.host.build.checkout import Checkout
from tests.host.support.own_podman import own_podman

PAGE = (places.flake() / "docs/tutorial.md").read_text()


def script(text):
    return "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md"])
def test_each_printed_command_is_one_that_kiln_takes(name):
    text = script((places.flake() / name).read_text())
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    commands = re.findall(r"\./kiln ([^\n&)]+)", re.sub(r"\$\w+", "/value", text).replace("\\\n", ""))
    assert "run" in [_parser.parse(shlex.split(each, comments=True)).command for each in commands]


@pytest.mark.skipif(
    not os.environ.get("KILN_TEST_TUTORIAL"),
    reason="it starts the server four times, on ports 8000 and 8765; KILN_TEST_TUTORIAL=1 runs it",
)
def test_the_half_with_no_gpu(flake, image, podman, tmp_path):
    podman.load(image())
    checkout = Checkout(flake, tmp_path / "kiln")
    (tmp_path / "bin").mkdir()
    # No test may give this machine's own systemd a unit.
    (tmp_path / "bin/systemctl").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "bin/systemctl").chmod(0o755)
    with own_podman(podman) as env:
        env |= {"PATH": f"{tmp_path / 'bin'}:{env['PATH']}", "no_proxy": "127.0.0.1"}
        command = ["bash", "-exc", script(PAGE.partition("## On four H200s")[0])]
        done = subprocess.run(command, cwd=checkout.root, env=env, stdout=subprocess.PIPE, text=True)
    shutil.rmtree(checkout.root / "demo", ignore_errors=True)  # a failure leaves gigabytes there
    print(done.stdout)
    assert done.returncode == 0
    assert done.stdout.startswith("reply: ")
    assert '"object":"chat.completion"' in done.stdout
    assert re.findall(r'"max_model_len":(\d+)', done.stdout) == ["131072", "196608"]
    assert checkout.git("status", "--short") == ""
