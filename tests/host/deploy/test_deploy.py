"""deploy, rollback --deploy and status --live, under a real podman with a real model server."""

import json
import re
import shlex

from tests.host.deploy.node import SETTLED, finish
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.host.support.registry import make_certificate
from tests.support import oci
from tests.support.commands import attempt, kiln, refused, report

BROKEN = "--no-such-flag"


def differences(*words):
    outcome = attempt("status", "prod", "--live", "--json", *words)
    found = json.loads(outcome.out)["live"]["differences"]
    assert outcome.status == bool(found)
    return [(each["what"], each["running"]) for each in found]


def placement(node):
    [found] = json.loads(node.podman("inspect", "kiln-prod"))
    return found["Config"]["Labels"]["kiln.route"].split()[:2], {
        each["Destination"]: each["Source"] for each in found["Mounts"]
    }


def test_a_broken_release_is_undone_and_a_rollback_needs_no_registry(node, monkeypatch):
    node.store_site()
    a = node.release("A", "--weights", node.model)
    with monkeypatch.context() as patch:
        patch.setenv("CONTAINERS_REGISTRIES_CONF", "/dev/null")
        assert "`insecure = true` in podman's registries.conf" in refused("deploy", "prod")
    assert report("deploy", "prod")["serving"] == a
    assert node.serving() == "A"
    first, place = node.podman("inspect", "--format={{.Id}}", "kiln-prod"), placement(node)
    assert report("deploy", "prod")["changed"] is False

    b = node.release("B", flags=BROKEN)
    message = refused("deploy", "prod")
    assert f"invalid argument: {BROKEN}" in message
    assert f"{a} answers again" in message
    assert node.serving() == "A"
    assert node.podman("inspect", "--format={{.Id}}", "kiln-prod") == first
    failure, back, _ = report("history", "prod")[-3:]
    assert (failure["image"], failure["outcome"], back["action"], back["image"]) == (
        b,
        "failed",
        "rollback",
        a,
    )
    assert "while starting" in back["reason"]

    node.release("C")
    # The endless request holds the deploy at its drain, however slow this machine is.
    endless = node.stream(1000)
    deploying = node.launch("deploy", "prod")
    assert any("1 still in flight" in line for line in deploying.stderr)
    endless.close()
    assert b'"completion_tokens":24' in node.stream(24).read()
    assert finish(deploying)[0] == 0
    assert node.serving() == "C"

    node.registry.stop()
    node.podman("system", "prune", "--all", "--force", "--volumes")
    assert "--offline" in refused("rollback", "prod", "--deploy")
    # llama.cpp writes a line in pieces. podman's --tail reorders those, and may drop the first line's.
    _, *times_of_c = re.findall(r"^\d+\.\d+\.\d+\.\d+", node.log("kiln-prod"), re.MULTILINE)
    rolled = report("rollback", "prod", "--offline", "--deploy")
    [saved] = (node.folder / "tmp").glob("kiln-prod-rolled-back-*.log")
    assert times_of_c
    assert [time for time in times_of_c if time not in saved.read_text()] == []
    assert saved.stat().st_mode & 0o777 == 0o600
    assert (rolled["image"], rolled["unchecked"]) == (a, ["blobs", "record"])
    assert (node.serving(), placement(node)) == ("A", place)
    assert node.containers() == SETTLED
    assert differences() == []


def test_what_was_changed_by_hand_shows_and_a_deploy_mends_or_refuses_it(node):
    node.store_site()
    node.release("A", "--weights", node.model, "--serve-args=--seed 1", "--env", "NOTE=ours")
    assert differences() == [("container", "there is none")]
    kiln("deploy", "prod")

    weights = node.model / "model.gguf"
    unsampled = weights.stat().st_size // 3
    oci.flip(weights, unsampled)
    assert differences() == [("weights", "model.gguf has other contents")]
    assert "model.gguf has other contents" in refused("deploy", "prod", "--every-byte")
    oci.flip(weights, unsampled)
    assert differences("--every-byte") == []
    (node.model / "generation_config.json").write_text("{}")
    assert "generation_config.json is not in the list" in refused("deploy", "prod")
    (node.model / "generation_config.json").unlink()

    command = kiln("render", "prod").out.replace("\\\n", "")
    kiln("stop", "prod")
    node.podman(*shlex.split(command.replace("--seed 1", "--seed 2").replace("=ours", "=theirs"))[1:])
    found = dict(differences())
    assert "--seed 2" in found["flags"]
    assert found["environment"] == "NOTE=theirs"

    node.podman("rm", "--force", "--time=0", "kiln-prod")
    other = node.push("other")
    publish, mount = f"--publish=127.0.0.1:{node.port}:8000", f"--volume={node.model}:/model:ro"
    node.podman("run", "--detach", "--name=by-hand", publish, mount, other, "/model")
    found = differences()
    assert ("container", "by-hand runs, which `kiln deploy` did not start") in found
    assert ("digest", other.partition("@")[2]) in found
    assert "--replace by-hand" in refused("deploy", "prod")
    kiln("deploy", "prod", "--replace", "by-hand")
    assert (node.serving(), differences()) == ("A", [])
    kiln("site", "prod", "--extra-args=--cpu-shares 512")
    assert [what for what, _ in differences()] == ["settings"]


def test_a_pinned_port_tls_and_the_api_key_survive_a_rollback(node, monkeypatch):
    certificate, _ = make_certificate(node.folder / "site")
    secure = "--serve-args=--port 9443 --ssl-certfile /site/tls.crt --ssl-keyfile /site/tls.key"
    node.store_site()
    node.release("A", secure)
    node.release("B", secure)
    with monkeypatch.context() as shell:
        shell.setenv("VLLM_API_KEY", "only-in-one-shell")
        kiln("deploy", "prod")

    kiln("rollback", "prod", "--deploy")

    ask = ("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
    assert node.request(*ask, certificate=certificate)[0] == 401
    assert node.request(*ask, certificate=certificate, key="only-in-one-shell")[0] == 200
    node.podman("healthcheck", "run", "kiln-prod")
    assert "only-in-one-shell" not in node.ledger.read_text()


def test_settings_that_only_the_running_server_has_are_not_lost(node):
    node.release("A", flags="odd:none")
    node.release("B", flags="odd:none")
    flags = ["--format=podman", "--gpus=0", "--port", node.port, "--model-volume", node.model]
    kiln("deploy", "prod", *flags)
    before = node.ledger.read_bytes()
    message = refused("rollback", "prod", "--deploy", *flags[:2])
    assert (node.ledger.read_bytes(), node.serving()) == (before, "B")
    kiln(*shlex.split(message.rpartition("To keep them: kiln ")[2]), "--gpus=0")
    kiln("rollback", "prod", "--deploy")
    assert node.serving() == "A"
