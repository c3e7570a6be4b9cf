"""The key, the addresses, the caches and the probes. The last test ends the server."""

import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest
from apis import COMPLETIONS, asking
from served import STALL_SECONDS

from kiln.formats.jit_log import COMPILING


def engine_of(server):
    [engine] = [each for each in psutil.Process(server.process.pid).children() if "EngineCor" in each.name()]
    return engine


def test_every_route_but_the_probes_and_metrics_needs_the_key(server):
    routes = re.findall(r"Route: (\S+), Methods: (\w+)", server.log())
    assert {"/invocations", "/tokenize", "/scale_elastic_ep"} < {path for path, _ in routes}
    answered = {
        (path, status)
        for path, method in [*routes, ("/a-new-route", "POST")]
        if (status := server.call(method, path, {} if method == "POST" else None, key=None).status) != 401
    }
    assert answered == {("/health", 200), ("/ping", 200), ("/metrics", 200)}


def test_it_listens_on_ipv6_and_ipv4(server):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6, and the server has started on it")
    assert [server.call("GET", "/health", host=host).status for host in ("::1", "127.0.0.1")] == [200, 200]


def test_the_start_removed_the_damaged_kernels(server):
    assert [(server.deepgemm / name).exists() for name in ("whole", "cut", "zeros")] == [True, False, False]


def test_it_started_with_a_full_cache(server):
    assert "is on a full volume" in server.log()


def test_deepgemm_went_on_in_tmp_when_its_cache_took_nothing(server):
    assert list(Path("/tmp").glob("kiln-deepgemm-*/strict/cache/*mqa_logits*/kernel.cubin"))


def test_the_metrics_say_that_the_full_volume_takes_no_histories(server):
    assert server.post(COMPLETIONS, prompt=[502] * 500, max_tokens=1).status == 200
    deadline = time.monotonic() + 60
    while "no room to spare" not in (text := server.call("GET", "/metrics").text):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    tiers = re.findall(r'^kiln_history_tier_active\{.*tier="(.*)"\} (.*)$', text, re.MULTILINE)
    assert tiers == [("host-cache", "1.0"), ("store", "0.0")]


def test_it_is_healthy_under_a_long_prompt_and_a_full_queue(server):
    bodies = [asking(COMPLETIONS, [500] * 190_000), asking(COMPLETIONS, [[501]] * 200, tokens=8)]
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.post, COMPLETIONS, **body) for body in bodies]
        while wait(replies, 0.2).not_done:
            assert server.call("GET", "/health").status == 200
    assert [len(json.loads(each.result().text)["choices"]) for each in replies] == [1, 200]


def test_it_is_unhealthy_while_the_engine_is_stuck(server):
    engine_of(server).suspend()
    try:
        server.wait_for_health(503, 4 * STALL_SECONDS)
    finally:
        engine_of(server).resume()
    server.wait_for_health(200, 4 * STALL_SECONDS)


def test_nothing_has_compiled(server):
    assert COMPILING not in server.log()


def test_it_exits_with_an_error_when_the_engine_dies(started):
    engine_of(started).send_signal(signal.SIGKILL)
    assert started.process.wait(120) == 1
