"""kubectl, a real API server under the `restricted` Pod Security level, and the Deployment controller."""

import json
import os
import subprocess

from kiln.build.setup import tools
from tests.host.deploy.kubernetes import api_server, controllers
from tests.host.deploy.node import wait_for
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.host.deploy.node.kubelet import KUBECTL, kubelet
from tests.support.commands import attempt, kiln, refused, report

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
SITE = [
    *("--format=kubernetes", "--namespace=glm", "--model-volume=weights", "--cache-volume=kernels"),
    *("--runtime-class=nvidia", "--node-selector=gpu=h200", "--cpu=32", "--memory=256Gi", "--any-user"),
]
OWN = {
    "priorityClassName": "system-node-critical",
    "containers": [{"name": "vllm", "env": [{"name": "OWN", "value": "1"}]}],
}


def test_a_restricted_namespace_deploys_undoes_and_rolls_back(node, monkeypatch):
    folder = node.folder / "cluster"
    folder.mkdir()
    (folder / "kubectl").write_text(KUBECTL.format(kubectl=tools.find("kubectl")))
    (folder / "kubectl").chmod(0o755)
    (folder / "patch.json").write_text(json.dumps({"Deployment": {"spec": {"template": {"spec": OWN}}}}))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(folder / "cache"))

    def kubectl(*words, given=None):
        done = subprocess.run(
            ["kubectl", "-n", "glm", *words], input=given, capture_output=True, text=True, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")  # Pod Security warns on stderr
        return done.stdout

    with (
        api_server(folder) as call,
        controllers(folder),
        kubelet(node, call, "glm", {"weights": node.model, "kernels": "kernels"}),
    ):
        for document in (
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "glm", "labels": RESTRICTED}},
            {
                "apiVersion": "node.k8s.io/v1",
                "kind": "RuntimeClass",
                "metadata": {"name": "nvidia"},
                "handler": "nvidia",
            },
        ):
            kubectl("create", "-f-", given=json.dumps(document))
        kiln("site", "prod", *SITE, "--patch", folder / "patch.json", "--load-timeout=240")
        a = node.release("A", "--weights", node.model)
        for user in ("--any-user", "--no-any-user"):
            kubectl(
                "apply",
                "--dry-run=server",
                "--validate=strict",
                "-f-",
                given=kiln("render", "prod", user).out,
            )
        assert "violates PodSecurity" in refused("deploy", "prod", "--model-volume", node.model)

        kiln("deploy", "prod")
        assert node.serving() == "A"
        [pod] = json.loads(kubectl("get", "pods", "-l", "app.kubernetes.io/name=vllm", "-ojson"))["items"]
        spec, [container] = pod["spec"], pod["spec"]["containers"]
        assert (spec["runtimeClassName"], spec["nodeSelector"]) == ("nvidia", {"gpu": "h200"})
        assert container["resources"]["requests"] == {"cpu": "32", "memory": "256Gi", "nvidia.com/gpu": "4"}
        assert ("runAsUser" in spec["securityContext"], spec["priorityClassName"]) == (
            False,
            OWN["priorityClassName"],
        )

        node.release("B", flags="--no-such-flag")
        assert "invalid argument: --no-such-flag" in refused("deploy", "prod")
        assert (node.serving(), report("status", "prod", "--live")["image"]) == ("A", a)

        node.release("C")
        kiln("deploy", "prod")
        assert a in kubectl("get", "pods", "-l", "app.kubernetes.io/name=kiln-previous", "-ojson")
        kubectl("set", "env", "deployment/kiln-prod", "BY_HAND=1")
        wait_for(lambda: "BY_HAND=1" in attempt("status", "prod", "--live").out)

        node.registry.stop()
        kiln("rollback", "prod", "--offline", "--deploy")
        assert node.serving() == "A"
        assert report("status", "prod", "--live")["live"]["differences"] == []
