"""Measure what the proxy costs ten streaming agents, in throughput and in the time to a first token.

    PYTHONPATH=src:. python3 benchmarks/proxy.py                # a small server that streams, under podman
    PYTHONPATH=src:. python3 benchmarks/proxy.py 8000 24816     # a deployed one, on this machine

The ports are the channel's and the server's own, which `docker port kiln-CHANNEL` prints. Requests go to each
in turn. Exits with 1 if a target is missed.
"""

import argparse
import http.client
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.host.deploy.node import finish, opened

LOST_PERCENT, ADDED_MILLISECONDS = 1, 5
AGENTS, TOKENS, FIRST_TOKENS = 10, 320, 200


def stream(connection, tokens):
    """The seconds to the first token."""
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.getenv('VLLM_API_KEY')}"}
    began = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body).encode(), headers)
    with connection.getresponse() as response:
        if not response.readline().startswith(b"data:"):
            sys.exit(f"port {connection.port} answered with status {response.status}")
        first = time.perf_counter() - began
        response.read()
    return first


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port))


def throughput(port):
    def agent(_):
        with connect(port) as connection:
            stream(connection, TOKENS)

    began = time.perf_counter()
    with ThreadPoolExecutor(AGENTS) as pool:
        list(pool.map(agent, range(AGENTS)))
    return AGENTS * TOKENS / (time.perf_counter() - began)


def medians(pairs):
    return map(statistics.median, zip(*pairs, strict=True))


def measure(ports, repeats):
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    with connect(ports[0]) as one, connect(ports[1]) as other:
        ours, bare = medians((1000 * stream(one, 1), 1000 * stream(other, 1)) for _ in range(FIRST_TOKENS))
    print(
        f"first token  {ours:.1f} ms against {bare:.1f} ms: {ours - bare:.1f} more, of {ADDED_MILLISECONDS}"
    )
    rate, bare_rate = medians(list(map(throughput, ports)) for _ in range(repeats))
    lost = 100 * (1 - rate / bare_rate)
    print(f"throughput   {rate:.0f} tokens/s against {bare_rate:.0f}: {lost:.2f}% less, of {LOST_PERCENT}")
    return int(ours - bare >= ADDED_MILLISECONDS or lost >= LOST_PERCENT)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ports", nargs="*", type=int, metavar="PORT")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if len(args.ports) not in (0, 2):
        parser.error("give both ports, or neither")
    if args.ports:
        return measure(args.ports, args.repeats)
    with opened() as node:
        os.environ.update(node.environment)
        node.store_site()
        node.release("A", flags="odd:none")
        status, said = finish(node.launch("deploy", "prod"))
        if status:
            sys.exit(said)
        return measure([node.port, int(node.podman("port", "kiln-prod").rpartition(":")[2])], args.repeats)


if __name__ == "__main__":
    sys.exit(main())
