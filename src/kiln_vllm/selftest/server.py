"""Run the image's entry point on loopback, and talk to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.formats.jit_log import NOT_COMPILING
from kiln.system import programs

# Beside other processes vLLM cannot measure what is free, so it is told. This holds the profile's context.
FIXED_CACHE = ("--kv-cache-memory-bytes=1500000000", "--gpu-memory-utilization=0.05")
ONE_GPU_ARGS = (
    "--worker-cls=kiln_vllm.selftest.one_gpu.SharingWorker",
    "--distributed-executor-backend=mp",
    "--disable-custom-all-reduce",
    *FIXED_CACHE,
)
ONE_GPU_ENV = {
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_NCHANNELS": "2",
    **{f"NCCL_{name}_ENABLE": "0" for name in ("NVLS", "MNNVL", "CUMEM", "CUMEM_HOST", "RAS")},
}
_ERROR = re.compile(f"[Ee]rror: |{NOT_COMPILING}")


@dataclass(frozen=True)
class Server:
    port: int
    log_path: Path
    process: "subprocess.Popen[bytes]"
    deadline: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    @contextmanager
    def open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        patience = max(1.0, self.deadline - time.monotonic())
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, patience)) as connection:
                data = None if body is None else json.dumps(body)
                connection.request(
                    "POST" if data else "GET", path, data, {"Content-Type": "application/json"}
                )
                response = connection.getresponse()
                if response.status != 200:
                    answer = f"{path} gave HTTP {response.status}: {response.read(500)!r}"
                    raise self._failure(answer) if response.status >= 500 else KilnError(answer)
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise self._failure(f"{path} gave no answer: {error}") from error

    def get(self, path: str) -> Any:
        with self.open(path) as response:
            return json.load(response)

    def post(self, path: str, **body: object) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def stream(self, path: str, **body: object) -> Iterator[Any]:
        with self.open(path, {**body, "stream": True}) as response:
            yield from (json.loads(line[len("data: ") :]) for line in response if line.startswith(b"data: {"))

    def counter(self, name: str) -> float:
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total{{"))

    def wait_until_healthy(self) -> None:
        while self.process.poll() is None:
            with suppress(KilnError), self.open("/health"):
                return
            if time.monotonic() > self.deadline:
                raise KilnError("the server was not ready in time; on a slow host, raise --timeout")
            time.sleep(0.5)
        cause = self._first_error() or (self.log().splitlines() or ["it logged nothing"])[-1][-400:]
        raise KilnError(f"the server ended with status {self.process.returncode}: {cause}")

    def _first_error(self) -> str | None:
        """That is the cause. Those of the processes above it only pass it on."""
        lines = self.log().splitlines()
        return next((line[-400:] for line in lines if _ERROR.search(line) and " WARNING " not in line), None)

    def _failure(self, what: str) -> KilnError:
        """vLLM tells a client nothing of why its engine died."""
        cause = self._first_error()
        return KilnError(f"{what}; the log's first error is: {cause}" if cause else what)


@contextmanager
def serve(
    model: Path, log_path: Path, args: Sequence[str], env: Mapping[str, str], seconds: float
) -> Iterator[Server]:
    """A healthy server, whose start and requests may take `seconds` in all."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "kiln_vllm.entrypoint.serve",
        str(model),
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    # A check must compute what it checks, and may run beside other servers on the same volume and memory.
    environ = {**os.environ, "KILN_HISTORY_STORE": "0", "KILN_HOST_CACHE_TOKENS": "32768", **env}
    environ.pop("VLLM_API_KEY", None)
    with (
        log_path.open("wb") as log,
        programs.started([*command, *args], env=environ, stdout=log, stderr=log, own_group=True) as process,
    ):
        try:
            server = Server(port, log_path, process, time.monotonic() + seconds)
            server.wait_until_healthy()
            yield server
        finally:
            programs.kill_group(process.pid)  # the engine and the ranks too, and with no wait for a drain
            process.wait()
