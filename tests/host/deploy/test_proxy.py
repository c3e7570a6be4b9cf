"""Requests wait while no accepted server is up, and the next release gets ready while the old one serves."""

import hashlib
import http.client
import json
import select
import shlex
import shutil
import socket
import ssl
import time
from pathlib import Path

import pytest

from kiln.deploy.proxy.config import MOST_WAITING
from kiln.formats import hold
from tests.host.deploy.node import LONG, SETTLED, wait_for
from tests.host.deploy.node.agents import ten_agents
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.host.support.registry import make_certificate
from tests.support.commands import attempt, kiln, refused, report

SMALL = "odd:none"
SLOW = {"prompt": "Hi", "seconds": 0.5}


def held_release(node, name, flags):
    kiln("pin", "prod", node.push(name, flags, labels={hold.LABEL: "1"}), "--model=small")


def ran(node):
    """Each request that has a `user`, with the release that ran it."""
    file = Path(node.podman("volume", "inspect", "--format={{.Mountpoint}}", "kernels"), "ran")
    return [tuple(line.split()) for line in file.read_text().splitlines()]


def post(node, body, host="127.0.0.1", context=None):
    """A connection on which the request has been sent."""
    connection = (
        http.client.HTTPSConnection(host, node.port, timeout=240, context=context)
        if context
        else http.client.HTTPConnection(host, node.port, timeout=240)
    )
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def is_answered(connection, seconds):
    return bool(select.select([connection.sock], [], [], seconds)[0])


def status_of(connection):
    with connection.getresponse() as response:
        connection.close()
        return response.status, response.headers["Retry-After"]


def test_no_request_fails_or_runs_twice_or_reaches_a_release_that_was_not_accepted(node):
    node.store_site()
    held_release(node, "A", SMALL)
    kiln("deploy", "prod")
    with ten_agents(("127.0.0.1", node.port), SLOW) as agents:
        held_release(node, "dies", "odd:dies")
        message = refused("deploy", "prod")
        assert "an import fails" in message
        assert "never stopped, and prod is pinned to it" in message
        assert "told to stop" not in node.log("kiln-prod")

        node.release("fails", flags="odd:fails")
        assert "healthy, yet" in refused("deploy", "prod")
        held_release(node, "B", SMALL)
        assert "getting ready" in kiln("deploy", "prod").err
        agents.go_on()
        assert "getting ready" not in kiln("rollback", "prod", "--deploy").err
        agents.go_on()
    assert agents.failed == []
    assert sorted(user for user, _ in ran(node)) == sorted(call.user for call in agents.calls)
    assert {release for _, release in ran(node)} == {"A", "B"}

    # The request that ends a server is not sent to the next, and the one after it waits for the restart.
    assert status_of(post(node, {"prompt": "crash", "user": "poison"})) == (502, None)
    assert (node.serving(), ran(node).count(("poison", "A"))) == ("A", 1)
    live = report("status", "prod", "--live")["live"]
    assert (live["proxy"], live["restarts"], node.containers()) == ("kiln-prod.proxy", 1, SETTLED)


def test_the_wait_has_limits_and_a_client_that_leaves_frees_its_place(node):
    node.store_site("--load-timeout=10")
    node.release("A", flags=SMALL)
    # As an earlier kiln left it, with the channel's address on the server itself.
    node.podman(*shlex.split(kiln("render", "prod").out.replace("\\\n", ""))[1:])
    assert "behind the proxy" in kiln("deploy", "prod", "--load-timeout=240").err
    assert "127.0.0.1:2" in node.podman("port", "kiln-prod")

    # A reply may begin before the proxy has seen the end of the request.
    quick = http.client.HTTPConnection("127.0.0.1", node.port, timeout=60)
    quick.request("POST", "/quick", headers={"Content-Length": "9"})
    assert status_of(quick) == (200, None)

    stream = post(node, {"prompt": "Hi", "stream": True, "user": "leaves"})
    with stream.getresponse() as response:
        assert response.readline() == b"data: first\n"
    stream.close()
    wait_for(lambda: "the client has left" in node.log("kiln-prod"), pause=0.2)

    node.podman("stop", "kiln-prod")
    assert node.request("/health")[0] == node.request("/metrics")[0] == 503
    leavers = [post(node, {"prompt": "Hi", "user": "gone"}) for _ in range(MOST_WAITING + 1)]
    [one_too_many] = wait_for(lambda: [each for each in leavers if is_answered(each, 0)])
    assert status_of(one_too_many) == (503, "30")
    for each in leavers:
        each.close()
    wait_for(lambda: not is_answered(late := post(node, SLOW), 1) and late).close()
    large = {
        "prompt": "{env.HOME} {http.vars.server} \\{ " + "x" * (31 << 20)
    }  # as Caddy writes placeholders
    waiting = post(node, large)
    node.podman("start", "kiln-prod")
    assert json.load(waiting.getresponse())["id"] == hashlib.sha256(json.dumps(large).encode()).hexdigest()
    waiting.close()
    assert ran(node) == [("leaves", "A")]

    node.podman("stop", "kiln-prod.proxy")
    assert "proxy: kiln-prod.proxy exited" in attempt("status", "prod", "--live").out
    assert report("deploy", "prod")["changed"] is False
    node.podman("stop", "kiln-prod")
    began = time.monotonic()
    assert status_of(post(node, SLOW)) == (503, "30")
    assert time.monotonic() - began >= 10

    kiln("stop", "prod")
    assert (node.request("/health")[0], node.containers()) == (0, {"kiln-prod.stopped": "exited"})
    assert sorted(name for name in node.podman("volume", "ls", "-q").split() if ".lock." not in name) == [
        "kernels"
    ]


def test_client_certificates_and_a_renewal_on_the_hosts_network(apart):
    node, folder = apart, apart.folder / "site"
    own, stranger = make_certificate(folder), make_certificate(node.folder / "tmp")
    place = ["--model-volume", node.model, "--extra-args=--network=host"]
    kiln("site", "prod", "--format=podman", "--gpus=0", "--no-api-key", *place)
    secure = (
        "--ssl-certfile /site/tls.crt --ssl-keyfile /site/tls.key --ssl-ca-certs /site/ca --ssl-cert-reqs 2"
    )
    shutil.copy(own[0], folder / "ca")
    node.release("A", f"--serve-args=--port {node.port} {secure}", flags=SMALL)

    def answer(shown, host="127.0.0.1"):
        context = ssl.create_default_context(cafile=own[0])
        context.check_hostname = False
        if shown:
            context.load_cert_chain(*shown)
        try:
            return status_of(post(node, {"prompt": "Hi"}, host, context))[0]
        except OSError:
            return None

    kiln("deploy", "prod")
    assert [answer(own), answer(own, "::1"), answer(stranger), answer(None)] == [200, 200, None, None]
    assert report("status", "prod", "--live")["live"]["differences"] == []
    inner = int(
        node.podman("inspect", '--format={{index .Config.Labels "kiln.route"}}', "kiln-prod").split()[-1]
    )
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", inner))

    make_certificate(folder)
    shutil.copy(own[0], folder / "ca")
    kiln("deploy", "prod", "--restart")
    assert (answer(own), sorted(node.containers())) == (200, ["kiln-prod", "kiln-prod.proxy"])


@LONG
def test_a_deploy_that_is_killed_while_the_next_release_waits_is_mended_by_the_next(node):
    node.store_site()
    held_release(node, "A", SMALL)
    kiln("deploy", "prod")
    # kiln stalls just before this command, and is then killed.
    node.wrap_podman(
        f'case "$*" in $STALL) touch {node.folder}/stalled; exec sleep 3600; esac\nexec $PODMAN "$@"'
    )
    stalls = {"B": "exec kiln-prod.next *", "C": "stop * kiln-prod", "D": "exec *os.remove*"}
    with ten_agents(("127.0.0.1", node.port), SLOW) as agents:
        for name, stall in stalls.items():
            held_release(node, name, SMALL)
            with node.launch("deploy", "prod", STALL=stall) as process:
                wait_for((node.folder / "stalled").exists)
                node.kill(process)
            (node.folder / "stalled").unlink()
            assert "kiln-prod.next" in attempt("status", "prod", "--live").out
            kiln("deploy", "prod")
            assert (node.serving(), node.containers()) == (name, SETTLED)

        held_release(node, "slow", "odd:never-ready")
        assert "did not get ready within 10 s" in refused("deploy", "prod", "--load-timeout=10")
        agents.go_on()
    assert agents.failed == []


@LONG
def test_a_new_address_and_no_proxy(apart):
    node = apart
    node.store_site("--bind=::1")
    node.release("A", flags=SMALL)
    kiln("deploy", "prod")
    assert (status_of(post(node, SLOW, "::1"))[0], node.serving()) == (200, None)
    kiln("site", "other", "--format=podman", "--bind=::1", "--port", node.port)
    kiln("pin", "other", report("status", "prod")["image"])
    node.podman("stop", "kiln-prod")
    assert "kiln-prod.proxy holds port" in refused("deploy", "other")

    kiln("site", "prod", "--bind=127.0.0.1", "--port=80")
    kiln("deploy", "prod")
    node.port = 80
    assert node.serving() == "A"
    kiln("site", "prod", "--no-proxy")
    kiln("deploy", "prod")
    assert (node.serving(), node.containers()) == ("A", {"kiln-prod": "running"})

    kiln("site", "prod", "--unset=no-proxy")
    node.release("fails", flags="odd:fails")
    refused("deploy", "prod")
    assert (node.serving(), node.containers()) == ("A", {"kiln-prod": "running"})
