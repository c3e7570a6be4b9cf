"""Questions for a server, asked from inside its container.

kiln hands this file's text to the container's Python, so it may import only the standard library. From
there the server is on loopback and its key is in the environment, whichever host kiln runs on.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import ssl
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_IN_FLIGHT = re.compile(r"^\w+:\w*requests_(?:running|waiting|processing|deferred)(?:\{.*\})? (\S+)$", re.M)
_FAULTS = (OSError, http.client.HTTPException)


class Server:
    def __init__(self, port: int, tls: bool, certificate: list[str] | None, key: str | None) -> None:
        self.port, self.context = port, None
        self.key = key or os.environ.get("VLLM_API_KEY")
        if tls:
            # The certificate is for the server's public name, and not for loopback.
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self.context.check_hostname, self.context.verify_mode = False, ssl.CERT_NONE
            if certificate:
                self.context.load_cert_chain(certificate[0], certificate[1] or None)

    def call(self, route: str, seconds: float, body: object = None) -> tuple[int, str]:
        connection = (
            http.client.HTTPSConnection("127.0.0.1", self.port, timeout=seconds, context=self.context)
            if self.context
            else http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)
        )
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self.key}"} if self.key else {}),
        }
        try:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            return response.status, response.read(2**24).decode(errors="replace")
        except _FAULTS as error:
            return 0, str(error) or type(error).__name__
        finally:
            connection.close()

    def health(self, seconds: float) -> str | None:
        deadline = time.monotonic() + seconds
        while (reply := self.call("/health", 10))[0] != 200:
            if time.monotonic() > deadline:
                return _fault("/health", reply)
            time.sleep(0.1)
        return None

    def completion(self, seconds: float) -> str | None:
        """/health passes on a server whose first forward pass will crash."""
        route = "/v1/models"
        reply = self.call(route, seconds)
        try:
            request = {
                "model": json.loads(reply[1])["data"][0]["id"],
                "prompt": "One, two, three,",
                "max_tokens": 8,
            }
            route = "/v1/completions"
            reply = self.call(route, seconds, {**request, "temperature": 0})
            made = json.loads(reply[1])
            if (
                reply[0] == 200
                and isinstance(made["choices"][0]["text"], str)
                and made["usage"]["completion_tokens"]
            ):
                return None
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        return _fault(route, reply)

    def chat(self, seconds: float, message: str) -> dict[str, str]:
        """The first tokens of the reply as `text`, thinking included, or else a `fault`."""
        route = "/v1/chat/completions"
        reply = self.call(
            route, seconds, {"messages": [{"role": "user", "content": message}], "max_tokens": 64}
        )
        if reply[0] != 200:
            return {"fault": _fault(route, reply)}
        said = json.loads(reply[1])["choices"][0]["message"]
        return {"text": "\n".join(filter(None, [said.get("reasoning"), said.get("content")]))}

    def refusal(self, seconds: float) -> str | None:
        """Nothing if the server refuses a request that has no key. This one is too malformed to be run."""
        self.key = None
        status, _ = self.call("/v1/completions", seconds, {"prompt": None})
        return None if status in (401, 403) else f"a request with no API key got HTTP {status}, and not 401"

    def own_metrics(self, seconds: float) -> str:
        return "\n".join(re.findall(r"^kiln_.*", self.call("/metrics", seconds)[1], re.M))

    def idle(self, seconds: float) -> str | None:
        return _in_flight(seconds, lambda: sum(map(float, _IN_FLIGHT.findall(self.call("/metrics", 5)[1]))))

    def unconnected(self, seconds: float) -> str | None:
        """The proxy opens a connection for each request, so this counts one that is still being read."""
        established = re.compile(rf"^ *\d+: \w+:{self.port:04X} \S+ 01 ", re.M)
        tables = list(Path("/proc/net").glob("tcp*"))
        return _in_flight(seconds, lambda: sum(len(established.findall(each.read_text())) for each in tables))


def _in_flight(seconds: float, count: Callable[[], float]) -> str | None:
    """Wait for the count of requests to reach 0."""
    deadline = time.monotonic() + seconds
    while left := count():
        if time.monotonic() > deadline:
            return f"{left:g} still in flight"
        time.sleep(0.05)
    return None


def _fault(route: str, reply: tuple[int, str]) -> str:
    return (
        f"{route} gave HTTP {reply[0]}: {reply[1][:200]}"
        if reply[0]
        else f"{route} gave no answer ({reply[1]})"
    )


def answer(question: str, seconds: float, server: dict[str, Any], **more: str) -> dict[str, Any]:
    return {"answer": getattr(Server(**server), question)(seconds, **more)}


if __name__ == "__main__":
    print("kiln-answer", json.dumps(answer(**json.loads(sys.argv[1]))))
