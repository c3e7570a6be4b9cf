"""The real docker and docker-compose clients, against podman's Docker-compatible service; and a kit."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kiln.build.setup import tools
from tests.host.deploy.node import LIMITS, finish, wait_for
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.host.support.registry import free_port
from tests.support.commands import attempt, kiln, refused, report

KIT_STEPS = """
    kiln() { "$PYTHON" -S kit/kiln "$@"; }
    kiln site prod --format podman --gpus 0 --port "$PORT" --model-volume "$MODEL"
    test -s kit/monitoring/rules.yml
    kiln weights "$MODEL" > sums
    kiln pin prod A.tar --model small --weights sums
    kept=$(kiln import A.tar)
    mv A.tar away.tar  # so the image is loaded from the site's own copy
    kiln deploy prod
    mv away.tar A.tar
    rm "$kept"
    kiln policy prod --gates replay
    echo '{"prompt": "Hi", "max_tokens": 2}' > calls.jsonl
    echo "server = { url = '$TRIAL', vllm = false }\nreplay.calls = 'calls.jsonl'" > plan.toml
    new=$(kiln import B.tar)
    kiln gate prod "$new" --plan plan.toml --env TRIED=1
    kiln promote prod "$new"
    kiln deploy prod
    podman inspect kiln-prod | grep -q TRIED=1
    rm A.tar
    kiln rollback prod --deploy
    kiln status prod --live
"""


@pytest.mark.parametrize("runtime", ["docker", "compose"])
def test_another_hosts_engine_deploys_undoes_and_rolls_back(node, runtime, monkeypatch):
    folders = [tools.find(name).parent for name in ("docker", "docker-compose")]
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))
    # This host grants neither unlimited locked memory nor a bridge, so the site's own settings say so.
    limits = [*LIMITS, "memlock=65536:65536"]
    own = {
        "network_mode": "slirp4netns",
        "ulimits": {limit.partition("=")[0]: int(limit.rpartition(":")[2]) for limit in limits},
        "environment": {"SITES_OWN": "1"},
    }
    (node.folder / "patch.json").write_text(json.dumps({"services": {"vllm": own}}))
    words = ["--network=slirp4netns", "--env=SITES_OWN=1", *(f"--ulimit={limit}" for limit in limits)]
    more = f"--extra-args={shlex.join(words)}" if runtime == "docker" else f"--patch={node.folder}/patch.json"
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", "another")
    with node.docker_api() as url:
        node.store_site("--host", url, more, runtime=runtime)
        a = node.release("A", "--weights", node.model, "--env", "NOTE=$HOME ${X:-y}", flags="odd:none")
        assert "no API key" in refused("deploy", "prod", "--bind=0.0.0.0")
        for key in ("first", "sec$ond"):
            monkeypatch.setenv("VLLM_API_KEY", key)
            kiln("deploy", "prod")
            assert node.takes(None, "first", "sec$ond") == [key]
        assert "another" not in node.podman("inspect", "--format={{.Config.Labels}}", "kiln-prod")

        node.release("B", flags="--no-such-flag")
        monkeypatch.setenv("VLLM_API_KEY", "never-served")
        assert "invalid argument: --no-such-flag" in refused("deploy", "prod")
        monkeypatch.delenv("VLLM_API_KEY")
        assert (node.serving(), report("status", "prod", "--live")["image"]) == ("A", a)

        # A pin that nobody deploys ends a switch, and must not leave the requests waiting.
        node.release("hangs", flags="odd:hangs")
        hanging = node.launch("deploy", "prod", PATH=os.environ["PATH"])
        wait_for(
            lambda: "a completion hangs" in node.log("kiln-prod.next") + node.log("kiln-prod"), pause=0.3
        )
        kiln("pin", "prod", a, "--env", "NOTE=$HOME ${X:-y}")
        assert "moved meanwhile" in finish(hanging)[1]
        assert node.takes("sec$ond") == ["sec$ond"]

        kiln("export", node.layout("C", "odd:none"), node.folder / "C.tar")
        kiln("pin", "prod", node.folder / "C.tar")
        kiln("deploy", "prod")
        assert node.serving() == "C"

        node.registry.stop()
        node.podman("system", "prune", "--all", "--force")
        kiln("rollback", "prod", "--offline", "--deploy")
        assert node.serving() == "A"
        assert report("status", "prod", "--live")["live"]["differences"] == []

        kiln("stop", "prod")
        assert (node.serving(), "stopped on purpose" in attempt("status", "prod", "--live").out) == (
            None,
            True,
        )
        assert "told to stop" in finish(node.launch("logs", "prod", PATH=os.environ["PATH"]))[1]
        kiln("deploy", "prod", "--offline")
        assert node.takes(None, "never-served", "sec$ond") == ["sec$ond"]


def test_a_kit_gates_and_deploys_a_partial_bundle_and_rolls_back_with_no_registry(node):
    kiln("export", node.layout("A"), node.folder / "A.tar")
    kiln("export", node.layout("B"), node.folder / "B.tar", "--base", node.folder / "A.tar")
    kiln("kit", node.folder / "kit", "--python", "{}.{}".format(*sys.version_info))
    node.registry.stop()
    # -S hides every installed package. Anything bound for another host would go to this dead proxy.
    bare = {name: value for name, value in node.environment.items() if name != "PYTHONPATH"}
    bare |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:1")
    bare |= {
        "PATH": f"{node.folder}/bin:/usr/sbin:/usr/bin:/bin",
        "HOME": str(node.folder),
        "PYTHON": str(Path(sys.executable).resolve()),
    }
    bare |= {"PORT": str(node.port), "MODEL": str(node.model), "TRIAL": f"http://127.0.0.1:{free_port()}"}
    done = subprocess.run(
        ["sh", "-ec", KIT_STEPS], cwd=node.folder, env=bare, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert node.serving() == "A"
    assert "what runs is the pinned release" in done.stdout
