"""One running vLLM server, reached over HTTP."""

import http.client
import json
import time
from collections import Counter
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

TIMEOUT_S = 120


class BenchmarkError(Exception):
    """A fault that the user can mend, shown without a traceback."""


class Server:
    def __init__(self, name, url):
        self.name = name
        try:
            self.address = urlsplit(url)
            self.port = self.address.port or 80
        except ValueError as error:
            raise BenchmarkError(f"{name}: {url!r} is not a URL: {error}") from None
        if self.address.scheme != "http" or not self.address.hostname:
            raise BenchmarkError(f"{name}: expected a URL such as http://127.0.0.1:8000, not {url!r}")

    @contextmanager
    def sending(self, path, body=None):
        """Send a request. vLLM abandons it if the block ends before the answer is read."""
        try:
            with closing(
                http.client.HTTPConnection(self.address.hostname, self.port, TIMEOUT_S)
            ) as connection:
                if body is None:
                    connection.request("GET", path)
                else:
                    data = body if isinstance(body, bytes) else json.dumps(body)
                    connection.request("POST", path, data, {"Content-Type": "application/json"})
                yield connection
        except (OSError, http.client.HTTPException) as error:
            raise BenchmarkError(f"{self.name}: no answer from {self.address.geturl()}: {error}") from None

    def read(self, connection):
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
        if response.status != 200:
            raise BenchmarkError(f"{self.name} answered HTTP {response.status}: {text[:500]}")
        return text

    def complete(self, prompts, **options):
        with self.sending(
            "/v1/completions", {"prompt": prompts, "ignore_eos": True, **options}
        ) as connection:
            return sorted(json.loads(self.read(connection))["choices"], key=lambda choice: choice["index"])

    def model(self):
        with self.sending("/v1/models") as connection:
            return json.loads(self.read(connection))["data"][0]["id"]

    def metrics(self):
        """vLLM's own metrics by name, without the prefix, summed over their labels."""
        with self.sending("/metrics") as connection:
            text = self.read(connection)
        totals = Counter()
        for line in text.splitlines():
            if line.startswith("vllm:"):
                sample, value = line.removeprefix("vllm:").rsplit(" ", 1)
                totals[sample.partition("{")[0]] += float(value)
        if "num_requests_running" not in totals:
            raise BenchmarkError(f"{self.name} reports no vLLM metrics; start it without --disable-log-stats")
        return totals

    def wait_until(self, condition, what):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition(metrics := self.metrics()):
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{self.name}: waited {TIMEOUT_S} s for {what}")
            time.sleep(0.01)
        return metrics
