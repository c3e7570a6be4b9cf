"""The real image on the hollow GPU, which podman finds in a CDI spec, under systemd and a real Prometheus."""

import json
import re
import time
from contextlib import contextmanager
from functools import partial

import pytest

from kiln.formats.launch import Launch
from kiln.release.ledger import profile
from kiln.release.oci.names import Reference
from tests.host.deploy import prometheus
from tests.host.deploy.node import LONG, wait_for
from tests.host.deploy.node.agents import ten_agents
from tests.host.deploy.node.fixtures import node_for_tests
from tests.host.deploy.node.gpu_host import gpu_host
from tests.support import ledgers, oci
from tests.support.commands import report

pytestmark = LONG
# Without weights or graphs these cannot be active.
IDLE_FEATURES = dict.fromkeys(("KILN_FAST_LOAD", "KILN_GRAPH_STEPS", "KILN_GRAPH_ATTENTION"), "0")
HOLLOW_VARIABLES = ("HOLLOW_GPUS", "LD_LIBRARY_PATH", "LD_PRELOAD", "CUTE_DSL_LIBS", "VLLM_NCCL_SO_PATH")


@contextmanager
def hollow_host(node, run_in_image):
    """Yields the host, and the flags that serve the small GLM."""
    (hollow := node.folder / "hollow").mkdir()
    hollow.chmod(0o777)
    show = "import json, os, sys; print(json.dumps([dict(os.environ), sys.argv[1:]]))"
    command = ("kiln-hollow-gpu", "/hollow", "1", "python3", "-c", show, "MODEL")
    printed = run_in_image(
        "default", *command, options=[f"--volume={hollow}:/hollow"], env=node.outer_environment
    )
    variables, (model, *flags) = json.loads(printed.stdout)
    node.store_site("--gpus=1", "--model-volume", f"{node.folder}{model}", "--load-timeout=900")
    with gpu_host(node, {name: variables[name] for name in HOLLOW_VARIABLES}, {hollow: "/hollow"}) as host:
        yield host, (*flags, "--enforce-eager")


@pytest.fixture
def site(image, podman, run_in_image, monkeypatch):
    """The node reads the image from the tests' own store, so it is pinned with no registry."""
    layout = image()
    [found] = json.loads(podman("inspect", podman.load(layout)).stdout)
    name = next(each for each in found["RepoDigests"] if each.endswith(oci.digest(layout)))
    reference = Reference(*name.split("@"))
    store = podman.command[1].removeprefix("--root=")
    with (
        node_for_tests(monkeypatch, images_in=store) as node,
        hollow_host(node, run_in_image) as (host, flags),
    ):

        def pin(name, *more, env=IDLE_FEATURES):
            launch, own = Launch(name, None, (*flags, *more), env), profile.runtime_flags(oci.record(layout))
            ledgers.write(node.ledger, ledgers.entry(name, image=reference, launch=launch, profile=own))

        host.pin = pin
        yield host


def assert_serves(node, name, key):
    wait_for(lambda: node.request("/v1/models", key=key)[0] == 200, 900, pause=0.5)
    assert node.containers() == {"kiln-prod": "running", "kiln-prod.proxy": "running"}
    assert node.request("/v1/models", key=key)[1]["data"][0]["id"] == name
    assert node.takes(None, "first-key", "second-key") == [key]
    assert report("status", "prod")["model"] == name


def test_a_deploy_a_broken_one_a_new_key_a_reboot_and_a_rollback(site):
    check = partial(assert_serves, site.node)
    site.pin("A")
    site.kiln("deploy", "prod", "--offline", VLLM_API_KEY="first-key")
    check("A", "first-key")
    assert re.search(r"features +all \d+ are active", site.kiln("status", "prod", "--live"))

    site.pin("B", "--no-such-flag")
    assert "and prod is pinned to it" in site.kiln("deploy", "prod", "--offline", status=1)
    check("A", "first-key")

    site.pin("C", env=IDLE_FEATURES | {"KILN_FAST_LOAD": "1"})
    site.kiln("deploy", "prod", "--offline", VLLM_API_KEY="second-key")
    check("C", "second-key")
    assert "fast-load is inactive" in site.kiln("status", "prod", "--live", status=1)

    site.reboot()
    check("C", "second-key")

    site.kiln("rollback", "prod", "--offline", "--deploy", VLLM_API_KEY="first-key")
    check("A", "second-key")


def test_ten_agents_lose_only_the_requests_that_ran_in_a_killed_engine(site):
    node, body = site.node, {"prompt": "Once upon a time", "max_tokens": 8, "ignore_eos": True}
    site.pin("A")
    site.kiln("deploy", "prod", "--offline", VLLM_API_KEY="first-key")
    # The server answers these without reading them, and the proxy must not hide that answer.
    for key, megabytes, status in [("first-key", 36, 413), ("wrong-key", 20, 401)] * 5:
        assert node.request("/v1/completions", {"prompt": "x" * (megabytes << 20)}, key=key)[0] == status

    with ten_agents(("127.0.0.1", node.port), body, "first-key") as agents:

        def through(*words, status=0):
            began = time.monotonic()
            said = site.kiln(*words, "prod", "--offline", status=status)
            agents.go_on(900)
            waited = max(call.ended - call.began for call in agents.calls if call.ended > began)
            print(f"{words}: {time.monotonic() - began:.0f} s, and the slowest reply took {waited:.0f} s")
            return said

        site.pin("B")
        assert "getting ready" in through("deploy")
        site.pin("too-small", "--num-gpu-blocks-override=2", "--gpu-memory-utilization=0.00001")
        assert "answers again, and prod is pinned to it" in through("deploy", status=1)
        through("rollback", "--deploy")
        assert agents.failed == []

        node.podman("exec", "kiln-prod", "pkill", "-KILL", "-f", "EngineCore")
        killed = time.monotonic()
        wait_for(lambda: agents.failed)
        agents.go_on(900)
    lost = agents.failed
    print(len(agents.calls), "calls; lost:", [(call.status, round(call.began - killed, 2)) for call in lost])
    assert len({call.user.partition("-")[0] for call in lost}) == len(lost)  # at most one of each agent
    replies = [json.loads(call.reply) for call in agents.calls if call.status == 200]
    assert {reply["choices"][0]["finish_reason"] for reply in replies} == {"length"}
    assert {reply["model"] for reply in replies} == {"A", "B"}
    assert_serves(node, "A", "first-key")


def test_a_stopped_engine_fires_the_alert_and_is_restarted(site):
    node = site.node
    # podman's health checks are units of their own, which would otherwise look in the default store.
    settings = [
        f"{name}={value}" for name, value in node.environment.items() if name.startswith("CONTAINERS_")
    ]
    site.run("systemctl", "set-environment", *settings)
    site.pin("A")
    site.kiln("deploy", "prod", "--offline", VLLM_API_KEY="first-key")
    with prometheus.scraping(node.folder, node.port) as query:
        [info] = wait_for(lambda: query("kiln_image_info"))
        assert info["metric"]["digest"] == report("status", "prod")["digest"]
        texts = [*prometheus.DASHBOARD_QUERIES, (prometheus.MONITORING / "rules.yml").read_text()]
        names = set(re.findall(r"([\w:]+)\{\s*job=", " ".join(texts)))
        assert [name for name in sorted(names) if not query(name)] == []

        # The health check asks for a token, yet a gate that counts finished requests does not see it.
        def totals():
            names = ("generation_tokens", "request_success")
            return [float(query(f"sum(vllm:{name}_total)")[0]["value"][1]) for name in names]

        tokens, finished = totals()
        node.podman("healthcheck", "run", "kiln-prod")
        assert wait_for(lambda: (now := totals())[0] > tokens and now)[1] == finished
        assert query("ALERTS") == []

        node.podman("exec", "kiln-prod", "pkill", "-STOP", "-f", "EngineCore")
        wait_for(lambda: query('ALERTS{alertname="KilnWedged",alertstate="firing"}'), 300, pause=2)
    # Nobody has asked it anything but the health check, on systemd's timer, which now ends it.
    wait_for(lambda: node.podman("inspect", "--format={{.RestartCount}}", "kiln-prod") == "1", 600, pause=5)
    assert_serves(node, "A", "first-key")
