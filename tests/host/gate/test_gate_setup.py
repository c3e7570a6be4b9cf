"""What `kiln gate` makes of a site and a plan, before it stops anything."""

import pytest

from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.gate import job as jobs
from kiln.release.oci.names import Reference
from tests.host.release import site as sites
from tests.support.commands import kiln


@pytest.fixture
def job(tmp_path, monkeypatch):
    with sites.opened(tmp_path, monkeypatch) as site:
        image, path = site.push("default"), tmp_path / "plan.toml"
        kiln("pin", "prod", image)

        def job(plan="", *args):
            path.write_text(f"gates = ['startup']\n[server]\n{plan}")
            options = {"plan_path": path, "root": None, "launch": Launch(args=args), "plain_http": False}
            return jobs.make(site.ledger, "prod", Reference.parse(image), **options)

        yield job


def test_the_sides_run_as_the_site_has_it(job):
    kiln("site", "prod", "--format=podman", "--extra-args=--ipc host")
    assert (job().plan.server.runtime, job("runtime = 'docker'").plan.server.runtime) == ("podman", "docker")

    def arguments():
        launcher = job().launcher
        return launcher._service(launcher.candidates[0]).arguments

    assert "--host=127.0.0.1" not in arguments()
    kiln("site", "prod", "--extra-args=--network host")
    assert "--host=127.0.0.1" in arguments()


def test_a_side_is_published_on_the_port_that_its_url_implies(job):
    kiln("pin", "prod", job().launcher.baseline.image, "--serve-args=--ssl-certfile=/model/tls.pem")
    launcher = job("url = 'https://127.0.0.1'").launcher
    assert launcher._service(launcher.candidates[0]).port == 443


def test_what_cannot_work_is_said_at_once(job, capsys):
    with pytest.raises(KilnError, match="the candidate has --ssl-certfile"):
        job("", "--ssl-certfile=/model/tls.pem")
    with pytest.raises(KilnError, match="only on an IP address"):
        job("url = 'http://gpu-node:18000'")
    job("runtime = 'running'\nidentify = ':'\nlogs = ':'\ncandidate_url = 'http://127.0.0.1:1'\ngpus = 2")
    assert "server.gpus has no use" in capsys.readouterr().err
