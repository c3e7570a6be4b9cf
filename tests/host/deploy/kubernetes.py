"""A real Kubernetes API server and its etcd, on loopback. node/cluster.py adds a node."""

import http.client
import json
import secrets
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager

from kiln.build.setup import tools
from tests.host.support.registry import free_port, make_certificate, wait_for_port


@contextmanager
def _serving(program, flags, port, folder):
    log = folder / f"{program}.log"
    with log.open("w") as file:
        command = [tools.find(program), *(f"--{name}={value}" for name, value in flags.items())]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        wait_for_port(port, process, log)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def api_server(folder):
    """Yields `call(method, path, yaml) -> (status, object)`, and writes `kubeconfig` in the folder."""
    certificate, key = make_certificate(folder)
    token, store, peer, port = secrets.token_hex(), free_port(), free_port(), free_port()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), f"http://127.0.0.1:{store}"),
        **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), f"http://127.0.0.1:{peer}"),
        "initial-cluster": f"default=http://127.0.0.1:{peer}",
    }
    server = {
        "etcd-servers": f"http://127.0.0.1:{store}",
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "192.0.2.0/24",
        "tls-cert-file": certificate,
        **dict.fromkeys(
            ("tls-private-key-file", "service-account-key-file", "service-account-signing-key-file"), key
        ),
        "service-account-issuer": "kiln-test",
        "token-auth-file": folder / "tokens.csv",
        # The controller that would create the default service account is not running, nor the one that
        # would take a new node's taint off.
        "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
    }

    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))

    def call(method, path, body="", content_type="application/yaml"):
        context = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=120)
        connection.request(
            method, path, body.encode(), {"Authorization": f"Bearer {token}", "Content-Type": content_type}
        )
        reply = connection.getresponse()
        return reply.status, json.load(reply)

    with ExitStack() as stack:
        stack.enter_context(_serving("etcd", etcd, store, folder))
        stack.enter_context(_serving("kube-apiserver", server, port, folder))
        deadline = time.monotonic() + 120
        while call("GET", "/api/v1/namespaces/default/services/kubernetes")[0] != 200:
            assert time.monotonic() < deadline, (folder / "kube-apiserver.log").read_text()[-3000:]
            time.sleep(0.2)
        yield call
