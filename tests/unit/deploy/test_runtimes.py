"""What kiln makes of answers from runtimes that the tests cannot run."""

import json
from pathlib import Path

import pytest

from kiln.deploy import lock
from kiln.deploy.client import Client
from kiln.deploy.engine import Engine
from kiln.deploy.nodes import gitops
from kiln.errors import KilnError
from kiln.system.programs import Finished

SAMPLES = Path(__file__).parents[2] / "samples"


def answering(output, status=0, asked=None):
    def run(command, **_):
        (asked if asked is not None else []).append(command)
        return Finished(command[0], status, output.encode())

    return run


def docker(version):
    server = {"Platform": {"Name": "Docker Engine - Community"}, "Version": version, "ApiVersion": "1.41"}
    return Engine("docker", answering(json.dumps(server)))


def test_a_docker_that_cannot_read_zstd_is_told_so():
    docker("23.0.0").require_zstd()
    with pytest.raises(KilnError, match=r"Docker 20.10.24\+dfsg1 cannot read the zstd layers"):
        docker("20.10.24+dfsg1").require_zstd()


@pytest.mark.parametrize(("application", "namespace"), [("glm", "argocd"), ("team_glm", "team")])
def test_argo_cd_is_paused_or_the_operator_is_told_that_it_is_not(application, namespace, capsys):
    marks = {"argocd.argoproj.io/tracking-id": f"{application}:apps/Deployment:glm/kiln-prod"}
    deployment, asked = {"metadata": {"name": "kiln-prod", "annotations": marks}}, []
    gitops.pause(Client(["kubectl"], answering("", asked=asked)), deployment)
    assert asked[0][-3:] == ["glm", f"--namespace={namespace}", "argocd.argoproj.io/skip-reconcile=true"]
    gitops.pause(Client(["kubectl"], answering("Error from server (Forbidden)", 1)), deployment)
    assert "Argo CD WILL UNDO THIS" in capsys.readouterr().err


class Remembered:
    """A store in this process, which the lock's keeper cannot reach."""

    def __init__(self, text):
        self.version, self.state = 1, lock.State.decode(text)

    def read(self):
        return str(self.version), self.state

    def swap(self, version, state):
        self.version, self.state = self.version + 1, state
        return True


def test_the_stored_lock_of_a_machine_that_has_gone_silent_runs_out_and_keeps_its_pin(monkeypatch, capsys):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    store = Remembered((SAMPLES / "deploy-lock-1.json").read_text())
    with lock.held(store, "deploy") as held:
        assert (held.require().command, held.require().pin) == ("deploy", "2026-01-02T03:04:05Z 5f3a9c1e")
    assert "waiting for ops@example.com's `kiln gate`" in capsys.readouterr().err
