"""A deploy never takes the key off a server, ignores a new one, or opens a server unasked."""

import json

from tests.host.deploy.node import finish, wait_for
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.support.commands import attempt, kiln, refused, report

SMALL = "odd:none"


def test_the_key_of_a_server_that_was_started_by_hand_is_kept(node):
    node.store_site("--no-proxy")
    node.release("A", flags=SMALL)
    publish, mount = f"--publish=127.0.0.1:{node.port}:8000", f"--volume={node.model}:/model:ro"
    by_hand = ["run", "--detach", "--name=by-hand", publish, mount]
    image = node.push("by-hand", "--api-key from-a-file")
    node.podman(*by_hand, image, "/model")
    wait_for(node.serving)
    assert "asks for an API key that kiln cannot find" in refused("deploy", "prod", "--replace=by-hand")
    node.podman("rm", "--force", "--time=0", "by-hand")

    node.podman(*by_hand, node.push("by-flag"), "/model", "--api-key", "by-hands-key")
    kiln("deploy", "prod", "--replace=by-hand")
    assert (node.serving(), node.takes(None, "by-hands-key")) == ("A", ["by-hands-key"])
    assert node.containers()["kiln-prod.replaced"] == "exited"


def test_a_changed_key_or_other_secret_takes_effect_and_a_rollback_keeps_the_running_key(node, monkeypatch):
    keys, file = (None, "first", "second", "third"), node.folder / "secrets"
    file.write_text("VLLM_API_KEY=first\n")
    node.store_site(f"--extra-args=--env-file {file}", "--secret-env=HUB_TOKEN", "--no-proxy")
    node.release("A", flags=SMALL)
    node.release("B", flags=SMALL)
    assert "HUB_TOKEN has no value" in refused("deploy", "prod")
    with monkeypatch.context() as shell:
        shell.setenv("HUB_TOKEN", "by-reference")
        kiln("deploy", "prod")
    assert report("deploy", "prod")["changed"] is False

    file.write_bytes(b"# rotated\r\nVLLM_API_KEY=second\r\n")
    kiln("deploy", "prod")
    assert node.takes(*keys) == ["second"]
    monkeypatch.setenv("VLLM_API_KEY", "third")
    kiln("deploy", "prod")
    assert node.takes(*keys) == ["third"]

    monkeypatch.setenv("VLLM_API_KEY", "")
    kiln("rollback", "prod", "--deploy")
    assert (node.serving(), node.takes(*keys)) == ("A", ["third"])
    assert "HUB_TOKEN=by-reference" in node.podman("inspect", "--format={{.Config.Env}}", "kiln-prod")
    assert "by-reference" not in node.ledger.read_text()


def test_a_server_that_others_can_reach_has_a_key_unless_the_site_says_otherwise(apart, monkeypatch):
    node = apart
    node.store_site("--bind=0.0.0.0", "--no-api-key")
    node.release("A", flags=SMALL)
    node.release("B", flags=SMALL)
    kiln("deploy", "prod")
    kiln("site", "prod", "--unset=no-api-key")
    assert "api key: a request with no API key" in attempt("status", "prod", "--live").out
    assert "would answer anybody" in refused("deploy", "prod")
    kiln(
        "site",
        "other",
        "--format=podman",
        "--gpus=0",
        "--model-volume",
        node.model,
        "--extra-args=--net=host",
    )
    kiln("pin", "other", report("status", "prod")["image"])
    assert "would answer anybody" in refused("deploy", "other")
    assert node.serving() == "B"
    assert "has no API key" in kiln("rollback", "prod", "--deploy").err
    assert node.serving() == "A"

    monkeypatch.setenv("VLLM_API_KEY", "first")
    node.release("ignores-its-key", flags="odd:open")
    assert "with no API key got HTTP 400" in refused("deploy", "prod")
    assert node.serving() == "A"


def test_the_operator_sees_where_histories_are_kept_and_a_tier_that_is_off_is_no_difference(node):
    node.store_site("--no-proxy")
    node.release("A", flags="odd:no-store")
    kiln("deploy", "prod")
    shown = " ".join(kiln("status", "prod", "--live").out.split())
    assert "host-cache in use store off: /cache is full" in shown
    assert report("status", "prod", "--live")["live"]["histories"] == [
        {"tier": "host-cache", "reason": "", "active": True},
        {"tier": "store", "reason": "/cache is full", "active": False},
    ]


def test_the_operator_sees_features_restarts_a_crash_and_a_stop(node):
    def live():
        return json.loads(attempt("status", "prod", "--live", "--json").out)["live"]

    node.store_site()
    image = node.push("A", "odd:inactive 9443", serve={"args": ["--port", "9443"], "env": {}})
    kiln("pin", "prod", image)
    kiln("deploy", "prod")
    assert [each["running"] for each in live()["differences"]] == [
        'fused-decode is inactive on rank 3 (needs "sm_90")'
    ]
    assert live()["histories"] == []
    assert f"KILN_DIGEST={image.partition('@')[2]}" in node.podman(
        "inspect", "--format={{.Config.Env}}", "kiln-prod"
    )

    # The runtime only marks a container unhealthy. The check itself ends one that stays so.
    node.podman("healthcheck", "run", "kiln-prod")
    node.podman("exec", "kiln-prod", "python3", "-c", "open('/tmp/wedged', 'w')")
    for _ in range(6):
        assert node.podman("healthcheck", "run", "kiln-prod", check=False) == "unhealthy"
    assert live()["restarts"] == 0
    node.podman("healthcheck", "run", "kiln-prod", check=False)
    wait_for(lambda: node.podman("inspect", "--format={{.RestartCount}}", "kiln-prod") == "1", pause=0.3)
    wait_for(node.serving)
    assert (live()["state"], live()["restarts"]) == ("running", 1)

    node.podman("kill", "kiln-prod")
    wait_for(lambda: node.containers()["kiln-prod"] == "exited")
    assert live()["state"] == "crashed"
    assert report("stop", "prod", "-m", "new driver")["changed"]
    assert (live()["state"], report("stop", "prod")["changed"]) == ("stopped", False)
    assert "told to stop" in finish(node.launch("logs", "prod"))[1]
    assert len(finish(node.launch("logs", "prod", "--tail=1"))[1].splitlines()) == 1
