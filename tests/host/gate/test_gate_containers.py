"""The gates start, identify and stop servers by digest with a real podman.

The images are tiny, and borrow their programs from the host. They share the host's network, since
a bridge would change the machine's firewall; so the wrapper turns --publish into a variable.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from kiln.build.setup import tools
from tests.host.gate.gate_site import HERE, wait_for
from tests.host.gate.gate_site.fixtures import *  # noqa: F403
from tests.host.support.registry import free_port
from tests.support import oci
from tests.support.commands import kiln

WRAPPER = """#!/bin/sh
case $1 in
run | create)
    verb=$1
    shift
    port=$(printf '%s\\n' "$@" | sed -n 's/^127.0.0.1:\\(.*\\):8000$/\\1/p')
    exec {podman} "$verb" {options} ${{port:+--network=host}} --env "PUBLISHED_PORT=$port" "$@" ;;
pull)
    shift
    exec {podman} pull --tls-verify=false "$@" ;;
*)
    exec {podman} "$@" ;;
esac
"""


@pytest.fixture
def host(site, podman, chat_model, rust_bench, tmp_path):
    """Turns the site into one that runs containers, and returns a way to call its podman."""
    inside, wrapper = tmp_path / "inside", tmp_path / "bin" / "podman"
    inside.mkdir()
    wrapper.parent.mkdir()
    llama_server = tools.find("llama-server")
    shutil.copy(HERE / "chat.jinja", inside)
    shutil.copy(HERE / "vllm.sh", inside / "vllm")
    (inside / "vllm").chmod(0o755)
    (inside / "settings").write_text(shlex.join([f"LLAMA_SERVER={llama_server}", f"VLLM_RS={rust_bench[0]}"]))
    borrowed = ["/usr", "/bin", "/lib", "/lib64", llama_server.parents[1], rust_bench[0].parent]
    options = [*podman.run_options, "--http-proxy=false", "--env=PATH=/site:/usr/bin"]
    options += [f"--volume={inside}:/site:ro", *(f"--volume={path}:{path}:ro" for path in borrowed)]
    real = shlex.join([shutil.which("podman"), *podman.command[1:]])
    wrapper.write_text(WRAPPER.format(podman=real, options=shlex.join(options)))
    wrapper.chmod(0o755)
    site.environment["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"
    site.plan["server"] = {
        "runtime": "podman",
        "url": f"http://127.0.0.1:{free_port()}",
        "model_volume": str(chat_model),
        "gpus": 0,
        "vllm": False,
        "start_timeout_s": 120,
    }
    del site.plan["accuracy"]
    site.plan["command"] = {"run": "podman ps --format '{{.Names}} {{.Image}}'"}

    def call(*words):
        return subprocess.run([wrapper, *words], check=True, capture_output=True, text=True).stdout.strip()

    yield call
    for name in ("kiln-prod", "kiln-prod.gate", "kiln-prod.gate-load", "by-hand"):
        podman("rm", "--force", "--time=0", name, check=False)


def release(site, name, flags="", **recorded):
    layout = oci.make_layout(
        site.folder / "layouts" / name, name, on_top={"/flags": f"--tags {name} {flags}".encode()}, **recorded
    )
    return kiln("push", layout, site.repository).last_line


def deploy(site, host, image, name="kiln-prod"):
    """Pin it, and run what `kiln render` prints."""
    ledger = ("--ledger", site.ledger)
    kiln("pin", "prod", image, *ledger)
    kiln("policy", "prod", "--gates=startup,long-context,command", *ledger)
    where = ("--port", site.port, "--model-volume", site.plan["server"]["model_volume"], "--gpus=1")
    words = shlex.split(kiln("render", "prod", "--format=podman", *where, *ledger).out.replace("\\\n", ""))
    del words[words.index("--device") : words.index("--device") + 2]
    words[words.index("--name") + 1] = name
    host("pull", image)
    container = host(*words[1:])
    wait_for(site.serving)
    return container


def running(host):
    return [
        line
        for line in host("ps", "--no-trunc", "--format={{.Names}} {{.ID}}").splitlines()
        if "kiln-prod" in line
    ]


def test_the_candidate_runs_alone_by_digest_and_the_same_container_comes_back(site, host):
    old, new = release(site, "old"), release(site, "new")
    container = deploy(site, host, old)
    site.plan["command"]["run"] += "; podman volume ls --format '{{.Labels}}'"

    status, result, messages = site.gate(new)

    assert status == 0, (result, messages)
    folder = Path(result["folder"])
    seen = (folder / "command/candidate/output.log").read_text().splitlines()
    assert [line for line in seen if "kiln-prod" in line] == [f"kiln-prod.gate {new}"]
    assert b'"command": "gate"'.hex() in "".join(seen)  # it held the runtime's deploy lock
    commands = [json.loads(line)["command"] for line in (folder / "commands.jsonl").read_text().splitlines()]
    [load] = [command for command in commands if "--max-concurrency=10" in command]
    assert load[load.index("--entrypoint") :][:5] == ["--entrypoint", "vllm", new, "bench", "serve"]
    assert running(host) == [f"kiln-prod {container}"]
    wait_for(lambda: site.serving() == "old")


def test_a_container_that_exits_is_refused_with_its_log(site, host):
    old, broken = release(site, "old"), release(site, "broken", "--no-such-flag")
    container = deploy(site, host, old)

    status, result, _ = site.gate(broken)

    assert status == 1
    assert "exited while starting" in result["gates"][0]["summary"]
    assert "--no-such-flag" in Path(result["folder"], "startup/candidate/server.log").read_text()
    assert running(host) == [f"kiln-prod {container}"]


def test_after_kill_9_the_pinned_container_is_back(site, host):
    old, new = release(site, "old"), release(site, "new")
    container = deploy(site, host, old)
    site.plan |= {"gates": ["command"], "command": {"run": "touch begun; exec sleep 600"}}
    process = site.begin_gate(new)
    wait_for((site.folder / "begun").exists)

    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=300)

    assert running(host) == [f"kiln-prod {container}"]


def test_the_kernels_benchmarks_run_in_each_image_that_has_a_build_of_its_own(site, host, tmp_path):
    def with_kernels(name):
        library = {"path": f"{oci.SITE}/kiln_kernels/_fused.so", "sha256": oci.sha256(name.encode())}
        return release(site, name, gpu_code={"libraries": [library]})

    (tmp_path / "inside/python3").write_text('#!/bin/sh\necho "$@"; ! grep inexact /flags')
    (tmp_path / "inside/python3").chmod(0o755)
    kiln("pin", "prod", with_kernels("sound"), "--ledger", site.ledger)
    arms = [{"name": "inexact", "image": with_kernels("inexact")}, {"name": "same", "env": {"A": "1"}}]
    site.plan |= {"gates": ["command"], "arms": arms}

    status, result, messages = site.gate(None)

    assert status == 0, messages
    assert [(arm["name"], arm["stage"]) for arm in result["arms"]] == [
        ("same", "gates"),
        ("inexact", "kernels"),
    ]
    printed = [path.read_text() for path in Path(result["folder"]).glob("kernels/*/output.log")]
    assert ["-m kiln_kernels.fused.benchmark" in each for each in printed] == [True, True]


def test_a_spare_node_gets_no_production_container(site, host):
    old, new = release(site, "old"), release(site, "new")
    kiln("pin", "prod", old, "--ledger", site.ledger)
    site.plan["gates"] = ["command"]

    status, _, messages = site.gate(new)

    assert status == 0, messages
    assert "production is not touched" in messages
    assert "kiln-prod" not in host("ps", "--all", "--format={{.Names}}")


def test_each_revision_is_measured_on_its_own_weights(site, host, chat_model, tmp_path):
    old, new = release(site, "old"), release(site, "new")
    kiln("pin", "prod", old, "--model-revision=r1", "--ledger", site.ledger)
    shown = "podman inspect --format '{{range .Mounts}}{{.Source}} {{end}}{{.Config.Env}}' kiln-prod.gate"
    site.plan |= {"gates": ["command"], "command": {"run": shown}}
    assert f"both would mount {chat_model}" in site.gate(new, "--model-revision=r2")[2]

    site.plan["server"]["model_volume"] = f"{tmp_path}/{{revision}}"
    (tmp_path / "r1").mkdir()
    assert f"weights should be in {tmp_path}/r2" in site.gate(new, "--model-revision=r2")[2]

    (tmp_path / "r2").symlink_to(chat_model)
    status, result, messages = site.gate(new, "--model-revision=r2", "--env=FAST=1")
    assert (status, result["unseen"]) == (0, []), messages
    seen = Path(result["folder"], "command/candidate/output.log").read_text()
    assert "FAST=1" in seen
    assert f"{tmp_path}/r2" in seen or str(chat_model) in seen


def test_weights_that_are_not_the_listed_ones_are_never_measured(site, host, tmp_path):
    old, new = release(site, "old"), release(site, "new")
    (tmp_path / "listed").mkdir()
    (tmp_path / "listed/config.json").write_text("{}")
    kiln("pin", "prod", old, "--weights", tmp_path / "listed", "--ledger", site.ledger)
    site.plan["gates"] = ["command"]

    status, result, messages = site.gate(new)

    assert (status, result) == (1, None)
    assert "weights are not those that are listed" in messages


def test_a_container_that_the_plan_does_not_name_is_left_alone(site, host):
    old, new = release(site, "old"), release(site, "new")
    deploy(site, host, old, name="by-hand")
    assert "runs as by-hand, not kiln-prod" in site.gate(new)[2]

    kiln("pin", "prod", new, "--ledger", site.ledger)
    site.plan["server"]["container"] = "by-hand"
    assert "the container by-hand is not the pinned release" in site.gate(old)[2]
    assert site.serving() == "old"
