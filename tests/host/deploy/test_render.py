"""The real readers accept what `kiln render` writes, and users' text reaches them unchanged."""

import json
import os
import shutil
import socketserver
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from kiln.build.setup import tools
from kiln.formats.launch import Launch
from tests.host.deploy.kubernetes import api_server
from tests.support.commands import kiln
from tests.support.ledgers import REPOSITORY, digest, entry, write

ODD = """it's "odd", $HOME ${X:-y} $(id) `id` $$ a:b #c \\ é 🔥"""
REASON = f"{ODD}\n---\nkind: Secret\u2028\x1b"
WEIGHTS = f"/srv/{ODD}"
IMAGE = f"{REPOSITORY}@{digest('a')}"
ARGUMENTS = ["/model", "--chat-template", ODD, "--seed", "1e3", f"--served-model-name={ODD}"]


@pytest.fixture
def rendered(tmp_path):
    launch = Launch(ODD, "0o7", tuple(ARGUMENTS[1:-1]), {"NOTE": ODD, "ON": "yes"})
    ours = entry("a", channel="Acme_Corp", reason=REASON, launch=launch)
    ledger = write(tmp_path / "ledger", ours, entry("by hand", record=None, marlin=None, launch=Launch()))
    return lambda *words: kiln("render", *words, "--ledger", ledger).out


def undoubled(text):
    """What the container gets, from a field in which $$ stands for $. A lone $ would be expanded."""
    assert "$" not in text.replace("$$", "")
    return text.replace("$$", "$")


def test_compose_accepts_the_file(rendered, tmp_path):
    def config(*words):
        (tmp_path / "compose.yaml").write_text(rendered(*words, "--format", "compose"))
        command = [tools.find("docker-compose"), "config", "--format", "json"]
        own = {"HOME": str(tmp_path), "VLLM_API_KEY": "from the shell"}
        done = subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["services"]["vllm"]

    service = config("Acme_Corp", "--model-volume", WEIGHTS, "--bind", "::1", "--port", 9000)
    # `config` expands variables, and then escapes each $ that is left so that its output can be read again.
    assert service["image"] == IMAGE
    assert [undoubled(word) for word in service["command"]] == ARGUMENTS
    assert undoubled(service["volumes"][0]["source"]) == WEIGHTS
    assert undoubled(service["labels"]["kiln.reason"]) == REASON
    assert undoubled(service["environment"]["NOTE"]) == ODD
    assert service["environment"]["VLLM_API_KEY"] == "from the shell"
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 4
    assert service["logging"]["options"] == {"max-size": "100m", "max-file": "5"}
    assert (service["shm_size"], service["ports"][0]["published"]) == (str(16 * 2**30), "9000")
    other = config(
        "prod", "--model-volume", "weights", "--cache-volume", "/var/cache/glm", "--gpu-ids=4,5,6,7"
    )
    assert other["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["4", "5", "6", "7"]
    assert [volume["type"] for volume in other["volumes"]] == ["volume", "bind"]


def test_kubernetes_accepts_the_manifest_and_its_pod(rendered, tmp_path):
    with api_server(tmp_path) as call:

        def create(group, kind, document):
            status, made = call("POST", f"{group}/namespaces/default/{kind}?fieldValidation=Strict", document)
            assert status == 201, made
            return made

        def apply(*words):
            deployment, service = rendered(*words, "--format", "kubernetes").split("\n---\n")
            misspelt = deployment.replace("startupProbe", "startupProb")
            assert (
                call("POST", "/apis/apps/v1/namespaces/default/deployments?fieldValidation=Strict", misspelt)[
                    0
                ]
                == 400
            )
            deployment, service = (
                create("/apis/apps/v1", "deployments", deployment),
                create("/api/v1", "services", service),
            )
            template = deployment["spec"]["template"]
            assert service["spec"]["selector"] == template["metadata"]["labels"]
            template["metadata"]["name"] = deployment["metadata"]["name"]
            pod = json.dumps({"apiVersion": "v1", "kind": "Pod", **template}, ensure_ascii=False)
            return deployment, create("/api/v1", "pods", pod)["spec"]

        deployment, pod = apply("Acme_Corp", "--model-volume", WEIGHTS, "--cache-volume", "glm-cache")
        _, other = apply("prod", "--model-volume", "weights", "--pull-secret", "registry", "--gpus", 8)

    (container,) = pod["containers"]
    assert deployment["metadata"]["annotations"]["kiln.reason"] == REASON
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert container["image"] == IMAGE
    assert [undoubled(word) for word in container["args"]] == ARGUMENTS
    assert [undoubled(item["value"]) for item in container["env"][1:]] == [ODD, "yes", digest("a")]
    assert container["resources"]["requests"] == {"nvidia.com/gpu": "4", "cpu": "6", "memory": "48Gi"}
    load = container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"]
    assert deployment["spec"]["progressDeadlineSeconds"] > load == 3600
    assert pod["volumes"][0]["hostPath"]["path"] == WEIGHTS
    assert pod["volumes"][2]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Gi"}
    assert other["volumes"][0]["persistentVolumeClaim"] == {"claimName": "weights", "readOnly": True}
    assert other["imagePullSecrets"] == [{"name": "registry"}]


def test_a_shell_reads_the_docker_command_word_for_word(rendered):
    script = "docker() { printf '%s\\0' \"$@\"; }\n" + rendered("Acme_Corp", "--model-volume", WEIGHTS)
    words = (
        subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]
    )
    assert words[-len(ARGUMENTS) - 1 :] == [IMAGE, *ARGUMENTS]
    assert {f"kiln.reason={REASON}", f"NOTE={ODD}"} <= set(words)


@pytest.mark.skipif(not shutil.which("docker"), reason="there is no docker client on PATH")
def test_the_docker_client_asks_for_the_right_container(rendered, tmp_path):
    asked = []

    class Engine(BaseHTTPRequestHandler):
        """Stands in for the daemon: notes what is to be created, and refuses."""

        def answer(self):
            if "/containers/create" in self.path:
                asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200 if self.path.endswith("/_ping") else 409)
            self.send_header("Api-Version", "1.44")
            self.end_headers()

        do_GET = do_HEAD = do_POST = answer

    # A socket's path may be only about a hundred bytes long.
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.UnixStreamServer(f"{folder}/s", Engine) as engine,
    ):
        threading.Thread(target=engine.serve_forever, args=[0.02], daemon=True).start()
        own = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "DOCKER_HOST": f"unix://{folder}/s"}
        command = ["sh", "-c", rendered("Acme_Corp", "--model-volume", WEIGHTS, "--gpu-ids=4,5,6,7")]
        done = subprocess.run(command, env=own, capture_output=True, check=False)
        engine.shutdown()
    assert len(asked) == 1, done.stderr
    container, host = asked[0], asked[0]["HostConfig"]
    assert (container["Image"], container["Cmd"]) == (IMAGE, ARGUMENTS)
    assert host["Mounts"][0] == {"Type": "bind", "Source": WEIGHTS, "Target": "/model", "ReadOnly": True}
    assert (host["DeviceRequests"][0]["DeviceIDs"], host["ShmSize"]) == (["4", "5", "6", "7"], 16 * 2**30)
    assert host["LogConfig"] == {"Type": "json-file", "Config": {"max-size": "100m", "max-file": "5"}}


def test_what_is_rendered_for_an_open_address_does_not_start_without_a_key(rendered, tmp_path):
    def starts(runtime, key, *words):
        text = rendered("prod", f"--format={runtime}", "--bind=0.0.0.0", *words)
        command = ["sh", "-c", f"docker() {{ :; }}\n{text}"]
        if runtime == "compose":
            command = [tools.find("docker-compose"), "--file=-", "config"]
        own = {"HOME": str(tmp_path), **({"VLLM_API_KEY": key} if key else {})}
        return subprocess.run(command, input=text.encode(), env=own, capture_output=True).returncode == 0

    for runtime in ("docker", "compose"):
        assert (starts(runtime, None), starts(runtime, "a-key")) == (False, True)
        assert starts(runtime, None, "--no-api-key")
