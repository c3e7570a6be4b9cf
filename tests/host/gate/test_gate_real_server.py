"""A night with the real image, on the hollow GPU under podman and systemd. It starts vLLM eight times."""

import json
import os
import shlex
import shutil
import signal

import pytest

from tests.host.deploy.node import wait_for
from tests.host.deploy.node.fixtures import node_for_tests
from tests.host.deploy.test_real_server import IDLE_FEATURES, hollow_host
from tests.host.gate.gate_site import toml
from tests.host.gate.gate_site.fixtures import *  # noqa: F403
from tests.host.support.registry import free_port
from tests.support import oci
from tests.support.commands import kiln

pytestmark = pytest.mark.skipif(
    not os.environ.get("KILN_TEST_REAL_NIGHT"), reason="it takes minutes; KILN_TEST_REAL_NIGHT=1 runs it"
)
ARMS = [
    {"name": "broken", "serve_args": "--no-such-flag"},
    {"name": "narrow", "serve_args": "--max-num-seqs=4", "env": {"TRIED": "narrow"}},
    {"name": "wide", "serve_args": "--max-num-seqs=8", "env": {"TRIED": "wide"}},
]


def push_without_copying(layout, registry):
    """The registry is given links to the layers, so that a push finds them there."""
    for layer in oci.record(layout)["layers"]:
        stored = registry.blob(layer["digest"])
        link = stored.parents[4] / "repositories/glm/_layers" / layer["digest"].replace(":", "/") / "link"
        for path in (stored, link):
            path.parent.mkdir(parents=True)
        stored.symlink_to(oci.blob(layout, layer["digest"]).resolve())
        link.write_text(layer["digest"])
    return kiln("push", layout, f"{registry.host}/glm").last_line


@pytest.fixture
def host(image, podman, run_in_image, rust_bench, monkeypatch, tmp_path):
    podman.load(layout := image())
    with (
        node_for_tests(monkeypatch, images_in=podman.command[1].removeprefix("--root=")) as node,
        hollow_host(node, run_in_image) as (host, flags),
    ):
        settings = [
            f"--serve-args={shlex.join(flags)}",
            *(f"--env={n}={v}" for n, v in IDLE_FEATURES.items()),
        ]
        kiln("pin", "prod", push_without_copying(layout, node.registry), "--model=glm", *settings)
        kiln("policy", "prod", "--gates=long-context")
        work = {"streams": 2, "requests_per_stream": 1, "input_tokens": 16, "output_tokens": 8}
        plan = {
            "server": {
                "url": f"http://127.0.0.1:{free_port()}",
                "bench": [str(word) for word in rust_bench],
                "tokenizer": str(node.folder / "hollow/glm-1"),
            },
            "startup": {"allow": ["must match w3_weight", "In NVFP4 linear"]},  # dummy weights' scales differ
            "screening": {"spread": 0.9},  # times on this GPU mean nothing, so no arm may lose by them
            "fixed-work": work | {"kernel_time": False},
            "long-context": {"prompts": 2, "input_tokens": 200, "output_tokens": 4},
            "arms": ARMS,
        }
        (node.folder / "night.toml").write_text("".join(f"{key} = {toml(it)}\n" for key, it in plan.items()))
        yield host
        shutil.copytree(node.folder / "evidence", tmp_path / "evidence")  # to read after a failure


def test_three_arms_survive_kill_9_and_the_winner_is_deployed_as_it_ran(host):
    node = host.node
    gate = ("gate", "prod", "--plan", node.folder / "night.toml", "--json")

    def production():
        assert node.containers() == {"kiln-prod": "running", "kiln-prod.proxy": "running"}
        assert node.request("/v1/models")[1]["data"][0]["id"] == "glm"
        return json.loads(node.podman("inspect", "kiln-prod"))[0]

    host.kiln("deploy", "prod")
    before = production()

    killed = node.launch(*gate)
    steps = node.folder / "evidence/prod-arms-1/screening"
    wait_for(lambda: (steps / "1-arm-broken/step.json").exists() or killed.poll() is not None, 1800)
    assert killed.poll() is None, killed.communicate()
    wait_for(lambda: node.containers().get("kiln-prod.gate") == "running")
    os.killpg(killed.pid, signal.SIGKILL)
    assert "the pinned release is running again" in killed.communicate(timeout=1800)[1]
    assert production()["Id"] == before["Id"]

    out, messages = node.launch(*gate).communicate(timeout=3600)
    result = json.loads(out or "{}")
    assert result.get("passed"), "\n".join([messages, *(arm["reason"] for arm in result.get("arms", ()))])
    assert "screening/1-baseline" not in messages
    assert [arm["status"] for arm in result["arms"]] == ["won", "not confirmed", "failed"]
    assert production()["Id"] == before["Id"]

    [winner] = [arm for arm in ARMS if arm["name"] == result["winner"]]
    host.kiln("promote", "prod", "--arm", winner["name"])
    host.kiln("deploy", "prod")
    old, new = before["Config"], production()["Config"]
    assert [word for word in new["Cmd"] if word not in old["Cmd"]] == [winner["serve_args"]]
    assert set(old["Cmd"]) < set(new["Cmd"])
    of_one_start = ("HOSTNAME=", "KILN_HOLD=")
    added = {each for each in set(new["Env"]) - set(old["Env"]) if not each.startswith(of_one_start)}
    assert added == {f"TRIED={winner['name']}"}
