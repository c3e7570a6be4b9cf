"""A container's health check: /health answers, and the server makes a token.

It runs in the container, as `python3 -c THIS PORT SCHEME [restart]`.
"""

import http.client
import json
import os
import re
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path

port, scheme, *restart = sys.argv[1:]


def call(route: str, body: object = None) -> http.client.HTTPResponse:
    link = http.client.HTTPConnection("127.0.0.1", int(port), timeout=10)
    if scheme == "https":  # The certificate is not for loopback.
        unchecked = ssl._create_unverified_context()
        link = http.client.HTTPSConnection(link.host, link.port, timeout=10, context=unchecked)
    key = os.environ.get("VLLM_API_KEY") or "none"
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    link.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
    return link.getresponse()


def tokens() -> list[bytes]:
    return re.findall(rb"\n\w+:\w*tokens\w*_total.*", call("/metrics").read())


def makes_tokens() -> bool:
    before = tokens()
    time.sleep(0.5)
    with suppress(OSError):
        if tokens() == before:
            # It is dropped at its first token, so that it never counts as a finished request.
            reply = call("/v1/completions", {"prompt": "One", "max_tokens": 256, "stream": True})
            return reply.status < 500 and (reply.status != 200 or b"choices" in reply.readline())
    return tokens() != before  # A busy server may keep the request waiting.


if restart:  # Docker and podman only mark a container unhealthy. They restart one that exits.
    start = Path("/proc/1/stat").read_text().split()[21]
    failures = Path(f"/tmp/.kiln-health-{start}")  # It exists once the server has been healthy.
    with suppress(OSError):
        failures.write_text(failures.read_text() + "x")
        for process in Path("/proc").glob("[0-9]*") if len(failures.read_text()) > 6 else ():
            with suppress(OSError):
                if (process / "ns/mnt").samefile("/proc/self/ns/mnt") and int(process.name) != os.getpid():
                    os.kill(int(process.name), 15 if process.name == "1" else 9)
# In this order, since the alert for a wedged server counts the requests that got nothing.
if not (makes_tokens() and call("/health").status == 200):
    sys.exit("the server makes no token, or /health fails")
if restart:
    with suppress(OSError):
        failures.write_text("")
