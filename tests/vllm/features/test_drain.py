"""A stop lets a reply in flight finish, with the flags that every target's profile has."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from kiln.formats import flags, stopping
from tests.vllm.support.paced_model import END, ENDING, WORD
from tests.vllm.support.targets_in_vllm import TARGETS, write_model

PATIENCE = 400
# A new process: a fork of this one could wait for ever on a lock that some earlier test's thread held.
SERVE = """
from tests.vllm.support import pretend_gpu
pretend_gpu.install()
from vllm.entrypoints.cli.main import main
main()
"""
REQUEST = {"model": "small", "prompt": [WORD], "stop_token_ids": [END]}


@pytest.mark.parametrize("name", TARGETS)
def test_the_profile_drains_for_as_long_as_a_stop_allows(name):
    profile = flags.parse(TARGETS[name]["profile"]["args"])
    assert stopping.stop_seconds(profile) == stopping.STOP_SECONDS
    assert stopping.stop_seconds(
        flags.parse([f"--shutdown-timeout={stopping.drain_seconds(profile) + 1}"])
    ) > (stopping.STOP_SECONDS)


@pytest.fixture
def running(tmp_path_factory):
    """The real `vllm serve`, a client, and the model's folder."""
    folder = write_model(tmp_path_factory.mktemp("drain"), "generic-hopper")
    words = [*TARGETS["generic-hopper"]["profile"]["args"], "--served-model-name=small", "--enforce-eager"]
    words += [f"--uds={folder}/socket", "--distributed-executor-backend=tests.vllm.support.paced_model.Paced"]

    command = [sys.executable, "-c", SERVE, "serve", folder, *words, "--no-enable-prefix-caching"]
    root = Path(__file__).parents[3]
    env = os.environ | {"PYTHONPATH": f"{root}:{root}/src", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    server = subprocess.Popen(command, env=env, start_new_session=True)
    transport = httpx.HTTPTransport(uds=f"{folder}/socket")
    with httpx.Client(transport=transport, base_url="http://localhost", timeout=PATIENCE) as client:
        yield server, client, folder
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def status(client):
    """Of a new request."""
    with suppress(httpx.ConnectError):
        return client.post("/v1/completions", json={**REQUEST, "max_tokens": 1}).status_code


def test_a_streamed_reply_finishes_across_sigterm_and_new_ones_are_refused(running):
    server, client, folder = running
    deadline = time.monotonic() + PATIENCE
    while status(client) != 200:
        assert server.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)

    request = {**REQUEST, "max_tokens": 8000, "stream": True}
    with client.stream("POST", "/v1/completions", json=request) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        next(events)
        server.terminate()
        while status(client) != 503:
            assert time.monotonic() < deadline
        time.sleep(1)  # an abort would have ended the reply by now
        (folder / ENDING).touch()
        *_, last, done = events
    assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")
    assert server.wait(PATIENCE) == 0
