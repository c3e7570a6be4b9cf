"""`kiln run` and `kiln shell`, from a checkout with an edit, under a plain podman and Docker's client."""

import json
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from kiln.build.setup import tools
from kiln.deploy import local
from tests.host.build.checkout import Checkout
from tests.host.deploy.node import wait_for
from tests.host.support.own_podman import own_podman
from tests.host.support.registry import free_port
from tests.support.commands import refused

PATCH = "patches/fast-load.patch"
LINE = "+            scale = batch.mT"
PATCHED = (
    "/usr/lib/python3.12/site-packages/vllm/model_executor/layers/quantization/utils/marlin_utils_fp4.py"
)


@pytest.fixture(scope="module")
def env(image, podman):
    podman.load(image())
    with own_podman(podman) as env:
        yield env


@pytest.fixture(scope="module")
def checkout(flake, tmp_path_factory):
    checkout = Checkout(flake, tmp_path_factory.mktemp("run") / "kiln")
    checkout.edit(PATCH, LINE, f"{LINE}  # edit 1")
    return checkout


def containers(env):
    return subprocess.check_output(
        ["podman", "ps", "--all", "--format={{.Names}}"], env=env, text=True
    ).split()


def test_run_serves_the_edit_until_it_is_told_to_stop(checkout, env, tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = [checkout.root / "kiln", "run", f"--port={port}", "--", "--enforce-eager"]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=errors, text=True) as run,
    ):
        try:
            assert run.stdout.readline().startswith("reply: "), log.read_text()
            assert "Its replies mean nothing" in log.read_text()
            asked = {"model": "small-glm", "prompt": "One", "max_tokens": 3}
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/completions",
                json.dumps(asked).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                assert json.load(response)["usage"]["completion_tokens"] > 0
            subprocess.check_call(
                ["podman", "exec", f"kiln-run-{port}", "grep", "-q", "edit 1", PATCHED], env=env
            )
            again = checkout.kiln("run", f"--port={port}", env=env)
            assert (again.returncode, "still serves" in again.stderr) == (1, True)
        finally:
            run.send_signal(signal.SIGTERM)
    assert (run.returncode, containers(env)) == (0, []), log.read_text()


def test_a_server_that_cannot_start_fails_the_command_with_its_cause(checkout, env, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "config.json").write_text("{")
    done = checkout.kiln("run", f"--port={free_port()}", "--gpus=0", "--model-volume", tmp_path, env=env)
    assert (done.returncode, containers(env)) == (1, [])
    assert "config.json" in done.stderr
    assert "the server ended before it had started" in done.stderr


def test_a_shell_has_the_edit_and_docker_is_sent_only_the_new_layers(checkout, env, tmp_path):
    script = f"grep -o 'edit .' {PATCHED}; echo $VLLM_GLM52_SM90_FUSED_MOE $A; exit 7"
    done = checkout.kiln("shell", "--env=A=b $c", "--gpus=0", input=script, env=env)
    assert (done.returncode, done.stdout) == (7, "edit 1\n1 b $c\n"), done.stderr

    # The archive may not pass 50 MB, where the whole image has 4 GB.
    (tmp_path / "docker").write_text(
        f"#!/bin/sh\ndocker={tools.find('docker')}\n"
        'if [ "$1" = load ]; then head -c 50000000 | $docker "$@"; else exec $docker "$@"; fi\n'
    )
    (tmp_path / "docker").chmod(0o755)
    checkout.edit(PATCH, "edit 1", "edit 2")
    options = "--extra-args=--network=none --ulimit=memlock=65536 --ulimit=nofile=4096 --ulimit=nproc=4096"
    with subprocess.Popen(
        ["podman", "system", "service", "--time=0", env["DOCKER_HOST"]], env=env
    ) as service:
        try:
            wait_for(Path(env["DOCKER_HOST"].removeprefix("unix://")).exists)
            words = ["shell", "--gpus=0", options, "--", "grep", "-o", "edit .", PATCHED]
            done = checkout.kiln(*words, input="", env=env | {"PATH": f"{tmp_path}:{env['PATH']}"})
        finally:
            service.terminate()
            checkout.edit(PATCH, "edit 2", "edit 1")
    assert "into docker" in done.stderr
    assert (done.returncode, done.stdout) == (0, "edit 2\n"), done.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--model-volume=/no/such"], 2, "there is no folder /no/such"),
        (["--model-volume=/tmp"], 1, "has no NVIDIA driver"),
        (["--gpus=3"], 2, "--gpus takes 1, 2, 4 or 8"),
        (["--", "-tp", "4"], 2, "give them as --gpus N"),
        (["--", "--port"], 2, "--port needs a value"),
        (["--format=compose"], 2, "takes docker or podman"),
        (["--replicas=2"], 2, "unrecognized arguments"),
    ],
)
def test_what_cannot_be_served_is_refused_before_a_build(monkeypatch, words, status, message):
    monkeypatch.setattr(local, "has_gpu", lambda: False)
    assert message in refused("run", "--format=podman", *words, status=status)


def test_an_open_address_needs_a_key(checkout, env):
    # The server would fail at once if the guard let it through, and it would have no network.
    words = ["--bind=0.0.0.0", "--extra-args=--network=none", "--", "--no-such-flag"]
    done = checkout.kiln("run", f"--port={free_port()}", *words, env=env)
    assert (done.returncode, "set VLLM_API_KEY" in done.stderr) == (2, True)
