"""kubectl against a real cluster of one node, under the `restricted` Pod Security level."""

import http.client
import json
import os
import re
import ssl
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from kiln.build.setup import tools
from tests.host.deploy.node import LONG, cluster, finish, machine, wait_for
from tests.host.deploy.node.agents import ten_agents
from tests.host.deploy.node.fixtures import node_for_tests
from tests.host.support.registry import make_certificate
from tests.support.commands import attempt, kiln, refused, report

SITE = [
    *("--format=kubernetes", "--namespace=glm", "--model-volume=weights", "--runtime-class=nvidia"),
    *("--node-selector=gpu=h200", "--gpus=1", "--cpu=100m", "--memory=64Mi", "--load-timeout=120"),
]
# kiln's own probes, with less patience.
HASTE = {
    "startupProbe": {"periodSeconds": 2, "failureThreshold": 60},
    "readinessProbe": {"periodSeconds": 1},
    "livenessProbe": {"periodSeconds": 4, "failureThreshold": 2},
}
with_services = pytest.mark.parametrize("site", [{"services": True}], indirect=True, ids=["kube-proxy"])
MANUAL = (Path(__file__).parents[3] / "docs/operate/deploying.md").read_text()


@pytest.fixture
def site(monkeypatch, request):
    machine.require_root()
    cluster.programs()
    with machine.own_network(), node_for_tests(monkeypatch) as node:
        monkeypatch.setenv("PATH", f"{tools.find('kubectl').parent}:{os.environ['PATH']}")
        node.environment["PATH"] = os.environ["PATH"]
        monkeypatch.setenv("KUBECONFIG", str(node.folder / "cluster/kubeconfig"))
        monkeypatch.setenv("KUBECACHEDIR", str(node.folder / "cache"))
        with cluster.cluster(node, gpus=2, **getattr(request, "param", {})) as made:
            yield made


def store_site(site, *more, patch=None):
    """`patch` is the site's own, to which the tests' haste is added."""
    patch = patch or {"Deployment": {"spec": {"template": {"spec": {"containers": [{"name": "vllm"}]}}}}}
    patch["Deployment"]["spec"]["minReadySeconds"] = 3
    patch["Deployment"]["spec"]["template"]["spec"]["containers"][0] |= HASTE
    (site.folder / "patch.json").write_text(json.dumps(patch))
    kiln("site", "prod", *SITE, "--patch", site.folder / "patch.json", *more)


def set_key(site, key):
    site.kubectl("delete", "secret", "kiln-prod", "--ignore-not-found")
    site.kubectl("create", "secret", "generic", "kiln-prod", f"--from-literal=VLLM_API_KEY={key}")


def ask(pod, route, body=None, key=None, certificate=None):
    address = pod["status"].get("podIP")
    if certificate:
        context = ssl.create_default_context(cafile=certificate)
        context.check_hostname = False
        connection = http.client.HTTPSConnection(address, 8000, timeout=20, context=context)
    else:
        connection = http.client.HTTPConnection(address, 8000, timeout=2)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, json.load(response)


def is_ready(pod):
    return any(each["ready"] for each in pod["status"].get("containerStatuses", ()))


def releases(site):
    return [ask(pod, "/v1/models")[1]["data"][0]["tags"][0] for pod in site.pods()]


def takes(pod, *keys, **how):
    body = {"prompt": "Hi", "max_tokens": 1}
    return [key for key in keys if ask(pod, "/v1/completions", body, key, **how)[0] == 200]


@contextmanager
def fewest_ready(site):
    """Yields a list of how many replicas were ready, each time that was asked."""
    counts, over = [], threading.Event()

    def watch():
        while not over.wait(0.7):
            counts.append(sum(map(is_ready, site.pods())))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield counts
    finally:
        over.set()
        thread.join()


def test_replicas_are_replaced_one_at_a_time_and_the_first_failure_undoes_the_switch(site):
    node = site.node
    store_site(site, "--replicas=2")
    a = node.release("A", flags="odd:none")
    for user in ("--any-user", "--no-any-user"):
        site.kubectl(
            "apply", "--dry-run=server", "--validate=strict", "-f-", given=kiln("render", "prod", user).out
        )
    assert "create secret generic kiln-prod" in refused("deploy", "prod")
    set_key(site, "first")
    kiln("deploy", "prod")
    assert [takes(pod, None, "first") for pod in site.pods()] == [["first"]] * 2
    assert {pod["status"]["qosClass"] for pod in site.pods()} == {"Burstable"}
    wait_for(lambda: all(map(is_ready, site.pods())))

    # Somebody else's pod has been waiting for a GPU, and would take the first that is freed.
    waiting = site.pods()[0]["spec"]
    waiting = {key: waiting[key] for key in ("containers", "volumes", "securityContext", "runtimeClassName")}
    site.create("Pod", "another", spec=waiting)
    before = {pod["metadata"]["uid"] for pod in site.pods()}
    node.release("B", flags="--no-such-flag")
    with fewest_ready(site) as counts:
        message = refused("deploy", "prod")
    assert "invalid argument: --no-such-flag" in message, message
    assert (min(counts), len(before & {pod["metadata"]["uid"] for pod in site.pods()})) == (1, 1)
    assert (releases(site), report("status", "prod", "--live")["image"]) == (["A", "A"], a)

    # The kubelet's own probe finds a server that answers /health and makes no token.
    wedged = site.pods()[0]["metadata"]["name"]
    site.kubectl("exec", wedged, "--", "python3", "-c", "open('/tmp/wedged', 'w')")
    wait_for(lambda: sum(pod["status"]["containerStatuses"][0]["restartCount"] for pod in site.pods()))
    assert json.loads(attempt("status", "prod", "--live", "--json").out)["live"]["restarts"] >= 1
    assert "told to stop" in finish(node.launch("logs", "prod", "--previous"))[1]

    kiln("stop", "prod", "-m", "new driver")
    assert site.pods() == []
    assert re.search("stopped on purpose by .*: new driver", attempt("status", "prod", "--live").out)


@LONG
def test_a_new_key_a_new_release_and_a_rollback_under_gitops_with_no_registry_or_secret(site):
    node = site.node
    store_site(site, "--replicas=2", "--no-proxy")
    set_key(site, "first")
    node.release("ignores-its-key", flags="odd:open")
    assert "NOTHING IS SERVING" in refused("deploy", "prod")
    wait_for(lambda: not site.pods())

    a = node.release("A", "--weights", node.model, flags="odd:none")
    assert "violates PodSecurity" in refused("deploy", "prod", "--model-volume", node.model)
    kiln("deploy", "prod")
    assert report("deploy", "prod")["changed"] is False
    set_key(site, "second")
    kiln("deploy", "prod")
    assert [takes(pod, None, "first", "second") for pod in site.pods()] == [["second"]] * 2

    wait_for(lambda: all(map(is_ready, site.pods())))
    c = node.release("C", flags="odd:none")
    with fewest_ready(site) as counts:
        kiln("deploy", "prod")
    assert (min(counts), releases(site)) == (1, ["C", "C"])
    assert a in json.dumps(site.pods("kiln-previous"))
    kept = {pod["metadata"]["uid"] for pod in site.pods()}
    kiln("site", "prod", "--replicas=1")
    kiln("deploy", "prod")
    [pod] = wait_for(lambda: len(found := site.pods()) == 1 and found)
    assert pod["metadata"]["uid"] in kept

    site.kubectl("set", "env", "deployment/kiln-prod", "BY_HAND=1")
    wait_for(lambda: "BY_HAND=1" in attempt("status", "prod", "--live").out)
    site.kubectl("label", "deployment", "kiln-prod", "kustomize.toolkit.fluxcd.io/name=apps")
    site.kubectl("delete", "secret", "kiln-prod")
    node.registry.stop()
    assert "Flux is paused" in kiln("rollback", "prod", "--offline", "--deploy").err
    assert '"kustomize.toolkit.fluxcd.io/reconcile": "disabled"' in site.kubectl(
        "get", "deployments", "-ojson"
    )
    assert (releases(site), takes(site.pods()[0], None, "second")) == (["A"], ["second"])
    assert report("status", "prod", "--live")["live"]["differences"] == []

    set_key(site, "")
    kiln("rollback", "prod", "--offline", "--deploy", "--to", c.partition("@")[2])
    assert (releases(site), takes(site.pods()[0], None, "second")) == (["C"], ["second"])


def entrance(site):
    return json.loads(site.kubectl("get", "service", "kiln-prod", "-ojson"))["spec"]["clusterIP"]


@LONG
@with_services
def test_requests_for_one_replica_wait_through_a_broken_deploy_a_good_one_and_a_rollback(site):
    node = site.node
    store_site(site)
    set_key(site, "first")
    node.release("A", flags="odd:none")
    kiln("deploy", "prod", "--no-proxy")
    assert "warning" not in kiln("deploy", "prod").err
    assert report("status", "prod", "--live")["live"]["proxy"] == "kiln-prod-proxy"
    with ten_agents((entrance(site), 8000), {"prompt": "Hi", "seconds": 0.5}, "first") as agents:
        node.release("fails", flags="odd:fails")
        assert "healthy, yet" in refused("deploy", "prod")
        node.release("B", flags="odd:none")
        kiln("deploy", "prod")
        agents.go_on()
        node.registry.stop()
        kiln("rollback", "prod", "--offline", "--deploy")
        agents.go_on()
    assert (agents.failed, releases(site)) == ([], ["A"])
    kiln("stop", "prod")
    assert "proxy" not in site.kubectl("get", "deployments,secrets", "-oname")


@LONG
@with_services
def test_the_manuals_recipe_for_tls(site):
    recipe = MANUAL.partition("\n## TLS\n")[2]
    patch = json.loads(re.search(r"```json\n(.*?)```", recipe, re.DOTALL)[1])
    certificate, key = make_certificate(site.node.folder)
    site.kubectl("create", "secret", "tls", "glm-tls", f"--cert={certificate}", f"--key={key}")
    set_key(site, "first")
    store_site(site, patch=patch)
    site.node.release("A", re.search("--serve-args='(.*?)'", recipe).expand(r"--serve-args=\1"))
    site.node.release("B")
    kiln("deploy", "prod")
    [pod] = wait_for(lambda: all(map(is_ready, found := site.pods())) and found)
    assert report("status", "prod", "--live")["live"]["proxy"] == "kiln-prod-proxy"
    for way_in in (pod, {"status": {"podIP": entrance(site)}}):
        assert takes(way_in, None, "first", certificate=certificate) == ["first"]
    with pytest.raises((OSError, http.client.HTTPException)):
        ask(pod, "/v1/models")
