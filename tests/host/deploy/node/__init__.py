"""A GPU node with no GPU: a real podman of its own, a real registry, and llama.cpp as the server.

The images are a few kB and borrow their programs from the host. podman is set up only through its own
configuration files, so kiln calls it as it would anywhere. slirp4netns publishes ports without touching
the machine's firewall.
"""

import http.client
import json
import os
import re
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import kiln as package
from kiln.build import places
from kiln.build.setup import tools
from kiln.release import proxy_image
from tests.host.support import small_chat_model
from tests.host.support.registry import Registry, free_port
from tests.support import oci
from tests.support.commands import kiln

HERE = Path(__file__).parent
PYTHON = Path(sys.executable).resolve()
PODMAN = shutil.which("podman")
IS_LONG = bool(os.environ.get("KILN_TEST_LONG_DEPLOYS"))
LONG = pytest.mark.skipif(not IS_LONG, reason="it takes minutes; KILN_TEST_LONG_DEPLOYS=1 runs it")
SETTLED = {"kiln-prod": "running", "kiln-prod.previous": "running", "kiln-prod.proxy": "running"}
LIMITS = ["nofile=4096:4096", "nproc=4096:4096"]  # podman's own are above what a confined CI host may grant


def wait_for(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def finish(process):
    out, err = process.communicate(timeout=600)
    assert "Traceback" not in err, err
    return process.returncode, out + err


def programs():
    """llama.cpp's server and a model for it. The first call needs the network, also for the proxy."""
    proxy_image.layout()
    folder = places.cache() / "test-models" / small_chat_model.REVISION
    return tools.find("llama-server"), small_chat_model.prepare(folder)


class Node:
    def __init__(self, folder, registry, images_in=None):
        """`images_in` is another podman's store, whose images this one may read."""
        self.outer_environment, self._images_in = dict(os.environ), images_in
        self.folder, self.registry, self.port = folder, registry, free_port()
        self.inside = []  # the words that run a command on the node, if it is a machine of its own
        self.ledger, self.model = folder / "releases.jsonl", folder / "the $model"
        self.model.mkdir()
        server, source = programs()
        for name in ("model.gguf", "config.json"):
            shutil.copy(source / name, self.model)
        for name in ("site", "tmp", "bin"):
            (folder / name).mkdir()
        shutil.copy(HERE / "vllm.py", folder / "site/vllm")
        (folder / "site/vllm").chmod(0o755)
        shutil.copy(HERE / "odd_server.py", folder / "site")
        # No test may give this machine's own systemd a unit. test_reboot.py boots one of its own.
        (folder / "bin/systemctl").write_text("#!/bin/sh\nexit 1\n")
        (folder / "bin/systemctl").chmod(0o755)
        (folder / "site/llama-server").write_text(str(server))
        borrowed = {
            "/lib",
            "/lib64",
            "/usr/lib",
            f"{sys.base_prefix}/lib",
            str(PYTHON),
            str(server.parents[1]),
        }
        self.volumes = [f"{folder}/site:/site:ro", *(f"{path}:{path}:ro" for path in sorted(borrowed))]
        self.volumes.append(f"{Path('/bin/sh').resolve()}:/bin/sh:ro")  # for the health check
        self.environment = {
            "KILN_LEDGER": str(self.ledger),
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "TMPDIR": str(folder / "tmp"),
            "PYTHONPATH": f"{Path(package.__file__).parents[1]}:{HERE.parents[3]}",
            **registry.environment,
            **self._configure(),
        }

    def _configure(self):
        folder = self.folder
        texts = {
            "CONTAINERS_CONF": f"""
                [containers]
                netns = "slirp4netns"
                http_proxy = false
                default_ulimits = {json.dumps(LIMITS)}
                volumes = {json.dumps([] if self._images_in else self.volumes)}
                [engine]
                runtime = "runc"
                cgroup_manager = "cgroupfs"
                exit_command_delay = 1
                events_logger = "file"
                tmp_dir = "{folder}/libpod"
                [network]
                network_config_dir = "{folder}/networks"
            """,
            "CONTAINERS_STORAGE_CONF": f"""
                [storage]
                driver = "{"overlay" if self._images_in else "vfs"}"
                graphroot = "{folder}/root"
                rootless_storage_path = "{folder}/root"
                runroot = "{folder}/run"
                options.additionalimagestores = {json.dumps([self._images_in] if self._images_in else [])}
            """,
            "CONTAINERS_REGISTRIES_CONF": f"""
                [[registry]]
                location = "{self.registry.host}"
                insecure = true
            """,
        }
        for name, text in texts.items():
            (folder / name).write_text(text)
        return {name: str(folder / name) for name in texts}

    def podman(self, *words, check=True):
        done = subprocess.run(
            [*self.inside, PODMAN, *map(str, words)],
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def layout(self, name, flags="", **recorded):
        """A release whose server says `name` when asked what it is."""
        top = {
            "/flags": f"--tags {name} {flags}".encode(),
            "/usr/bin/vllm": "/site/vllm",
            "/usr/bin/python3": str(PYTHON),
        }
        return oci.make_layout(self.folder / "layouts" / name, name, on_top=top, **recorded)

    def push(self, name, flags="", **recorded):
        return kiln("push", self.layout(name, flags, **recorded), f"{self.registry.host}/glm").last_line

    def store_site(self, *more, runtime="podman"):
        place = ["--port", self.port, "--model-volume", self.model, "--cache-volume", "kernels"]
        kiln("site", "prod", "--format", runtime, "--gpus=0", "--load-timeout=240", *place, *more)

    def release(self, name, *pin, flags=""):
        image = self.push(name, flags)
        kiln("pin", "prod", image, "--model=small", *pin)
        return image

    def request(self, route, body=None, *, key=None, certificate=None):
        """The status and the JSON; (0, None) if nothing answers."""
        if certificate:
            context = ssl.create_default_context(cafile=certificate)
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=240, context=context)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=240)
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
        try:
            with suppress(BrokenPipeError, ConnectionResetError):  # as httpx does, to read an early refusal
                connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, json.load(response)
        except (OSError, http.client.HTTPException):
            return 0, None
        finally:
            connection.close()

    def stream(self, tokens):
        """A completion that the server has begun. Closing it cancels it."""
        body = {"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "stream": True}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=240)
        connection.request("POST", "/v1/completions", json.dumps(body), {"Connection": "close"})
        response = connection.getresponse()
        assert response.readline().startswith(b"data:")
        if connection.sock:
            connection.sock.close()  # the response keeps the socket open for itself
        return response

    def serving(self):
        """The release that answers at the site's address, by the server's own word."""
        status, models = self.request("/v1/models")
        return models["data"][0]["tags"][0] if status == 200 else None

    def takes(self, *keys):
        """Those of the keys that get a completion. None stands for no key."""
        ask = {"prompt": "Hi", "max_tokens": 1}
        return [key for key in keys if self.request("/v1/completions", ask, key=key)[0] == 200]

    def log(self, name):
        done = subprocess.run(
            [*self.inside, PODMAN, "logs", name], env=os.environ | self.environment, capture_output=True
        )
        return (done.stdout + done.stderr).decode()

    def wrap_podman(self, script):
        """From now on kiln's podman is this shell script, in which $PODMAN is the real one."""
        wrapper = self.folder / "bin/podman"
        wrapper.write_text(f"#!/bin/sh\nPODMAN={PODMAN}\n{script}")
        wrapper.chmod(0o755)

    def containers(self):
        listed = json.loads(self.podman("ps", "--all", "--format=json"))
        return {item["Names"][0]: item["State"] for item in listed}

    def launch(self, *words, **variables):
        mark = secrets.token_hex(8)
        process = subprocess.Popen(
            [*self.inside, sys.executable, "-m", "kiln", *map(str, words)],
            env=os.environ | self.environment | variables | {"KILN_TEST_LAUNCH": mark},
            start_new_session=True,
            # A shell makes its background jobs ignore Ctrl-C, and these tests may be one.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        process.mark = mark
        return process

    def kill(self, process):
        """kill -9 a launched kiln, its forks and the clients that they run. Containers live on."""

        def members():
            for folder in Path("/proc").glob("[0-9]*"):
                with suppress(OSError):
                    is_ours = process.mark.encode() in (folder / "environ").read_bytes()
                    command = (folder / "cmdline").read_bytes()
                    if is_ours and not re.search(
                        rb"conmon|slirp4netns|rootlessport|runc|\0cleanup\0", command
                    ):
                        yield int(folder.name)

        # All are stopped first, so that none sees another die and makes up for it.
        for how in (signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL):
            for member in list(members()):
                with suppress(ProcessLookupError):
                    os.kill(member, how)

    @contextmanager
    def docker_api(self):
        """podman's Docker-compatible service. Yields its URL."""
        socket = self.folder / "api.sock"
        command = [PODMAN, "system", "service", "--time=0", f"unix://{socket}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | self.environment, **quiet) as service:
            try:
                wait_for(socket.exists)
                yield f"unix://{socket}"
            finally:
                service.kill()


@contextmanager
def opened(**how):
    # A socket's path may be only about a hundred bytes long.
    # A container's exit starts a podman of its own, which may still write there as the folder is removed.
    with tempfile.TemporaryDirectory(prefix="kiln-", dir="/var/tmp", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        with Registry(folder / "registry") as registry:
            node = Node(folder, registry, **how)
            try:
                yield node
            finally:
                node.podman("rm", "--all", "--force", "--time=0", check=False)
                if not how:
                    node.podman("rmi", "--all", "--force", check=False)
