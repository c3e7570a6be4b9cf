"""The image's entry point on the hollow GPU, with a key, a full /cache and a damaged cache of DeepGEMM's."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import zipfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from kiln.build.gpucode.listing import PRECOMPILED

KEY = "the-key"
STALL_SECONDS = 8
PATIENCE = 600
FLAGS = ["--served-model-name=glm", "--enforce-eager", "--worker-cls=scripted_worker.ScriptedWorker"]
FLAGS += ["--kv-offloading-size=1"]  # so that a host with little memory has a host cache too


class Reply(NamedTuple):
    status: int
    text: str

    @property
    def events(self):
        """A stream's, or the one of a whole reply."""
        assert self.status == 200, self.text
        if self.text.startswith("{"):
            return [json.loads(self.text)]
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]


class Server:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.deepgemm = folder / "deepgemm/strict/cache"
        self._damage_the_caches()

    def _damage_the_caches(self):
        with zipfile.ZipFile(f"/{PRECOMPILED}") as archive:
            cubin = archive.read(next(n for n in archive.namelist() if "sm90_" in n and n.endswith(".cubin")))
        half = cubin[: len(cubin) // 2]
        for name, data in {"whole": cubin, "cut": half, "zeros": half.ljust(len(cubin), b"\0")}.items():
            (self.deepgemm / name).mkdir(parents=True)
            (self.deepgemm / name / "kernel.cubin").write_bytes(data)
        # DeepGEMM can now write nothing here, as when the volume fills after the start.
        (self.deepgemm.parent / "tmp").touch()
        if (size := shutil.disk_usage("/cache").total) < 8 << 20:
            with suppress(OSError):
                Path("/cache/filler").write_bytes(bytes(size))

    def start(self):
        self.stop()
        env = os.environ | {
            "VLLM_API_KEY": KEY,
            "KILN_ENGINE_STALL_SECONDS": str(STALL_SECONDS),
            "DG_JIT_CACHE_DIR": str(self.folder / "deepgemm"),
        }
        command = ["kiln-hollow-gpu", self.folder, "1", "kiln-serve", "MODEL", *FLAGS, f"--port={self.port}"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        self.wait_for_health(200)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "glm-1/tokenizer.json"))

    def stop(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wait_for_health(self, status, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while True:
            with suppress(ConnectionError):
                if self.call("GET", "/health").status == status:
                    return
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()[-6000:]
            time.sleep(0.3)

    def call(self, method, path, body=None, key=KEY, host="127.0.0.1", seconds=120):
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        with closing(http.client.HTTPConnection(host, self.port, seconds)) as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return Reply(response.status, response.read().decode())

    def post(self, path, **body):
        return self.call("POST", path, {"model": "glm", **body})

    def answers(self, seconds=120):
        """An ordinary request."""
        with suppress(OSError):
            body = {"prompt": "hi", "max_tokens": 1}
            return self.call("POST", "/v1/completions", body, seconds=seconds).status == 200
        return False

    def script(self, text, end="<|observation|>"):
        """The fields under which the model writes this."""
        return {"vllm_xargs": {"script": self.tokenizer.encode(text + end).ids}}

    def prompts(self):
        """Those that the worker was asked to show, as JSON."""
        return re.findall(r"prompt: (\[.*\])", self.log())

    def prompt_of(self, path, body):
        """The tokens that reach the model, which must be the same whole and streamed."""
        before = len(self.prompts())
        for stream in (False, True):
            assert self.post(path, **body, stream=stream, vllm_xargs={"show_prompt": 1}).events
        whole, streamed = map(json.loads, self.prompts()[before:])
        assert whole == streamed
        return whole

    def text_of(self, path, body):
        return self.tokenizer.decode(self.prompt_of(path, body), skip_special_tokens=False)
