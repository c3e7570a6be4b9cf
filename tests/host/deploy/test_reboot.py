"""A GPU host under a real systemd and a CDI spec, through power cuts."""

from tests.host.deploy.node import SETTLED, wait_for
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.host.deploy.node.gpu_host import gpu_host
from tests.support.commands import report


def test_only_the_right_server_returns_and_a_gpus_variables_are_no_difference(node):
    node.store_site("--gpus=2", "--gpu-ids=2,3")
    by_hand = node.push("by-hand", "odd:none")
    a = node.release("A", flags="odd:none")
    with gpu_host(node, {"ANOTHER_VENDORS": "1"}) as host:
        publish = f"--publish=127.0.0.1:{node.port}:8000"
        node.podman("run", "--detach", "--name=by-hand", "--restart=always", publish, by_hand, "/model")
        host.kiln("deploy", "prod", "--replace=by-hand", VLLM_API_KEY="first")
        variables = node.podman("inspect", "--format={{.Config.Env}}", "kiln-prod")
        assert [f"HAS_GPU_{n}" in variables for n in range(4)] == [False, False, True, True]
        assert "is this release already" in host.kiln("deploy", "prod")

        node.release("B", flags="--no-such-flag")
        assert "and prod is pinned to it" in host.kiln("deploy", "prod", status=1)
        assert report("status", "prod")["image"] == a

        host.reboot()
        host.started_units()
        node.podman("start", "--all", "--filter=restart-policy=always")  # what podman-restart.service runs
        assert (wait_for(node.serving), node.containers()) == ("A", SETTLED)
        assert node.takes(None, "first") == ["first"]
        host.kiln("status", "prod", "--live")

        host.kiln("stop", "prod")
        host.reboot()
        host.started_units()
        assert node.containers()["kiln-prod.stopped"] == "exited"
        host.kiln("deploy", "prod")
        assert node.takes(None, "first") == ["first"]
        host.run("systemctl", "disable", "kiln-prod.service")
        assert "kiln-prod.service is not enabled" in host.kiln("status", "prod", "--live", status=1)
