"""Kills, dropped links and full disks at seeded points of a deploy. KILN_TEST_SEEDS=N tries N of each."""

import os
import random
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from tests.host.deploy.node import finish, machine, wait_for
from tests.host.deploy.node.fixtures import node_for_tests
from tests.support.commands import attempt, kiln

# While the link is down a call fails, be it before the runtime has heard it or after it has done its work.
LINK = """cut() {{ echo "Error: unable to connect to Podman socket" >&2; exit 125; }}
echo "$*" | head -n 1 >> {folder}/calls
[ -e {folder}/down ] && cut
$PODMAN "$@"
status=$?
[ -e {folder}/down ] && cut
exit $status
"""
MOST_CALLS = 100  # about what a deploy makes


@contextmanager
def small_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def node(monkeypatch):
    """Its temporary folder and its ledger share a small disk."""
    machine.require_root()
    with node_for_tests(monkeypatch) as node, small_disk(node.folder / "tmp"):
        node.ledger = node.folder / "tmp/releases.jsonl"
        node.environment["KILN_LEDGER"] = str(node.ledger)
        monkeypatch.setenv("KILN_LEDGER", str(node.ledger))
        monkeypatch.setenv("VLLM_API_KEY", "the-key")
        node.store_site()
        node.release("first", flags="odd:none")
        with monkeypatch.context() as roomy:  # podman copies the proxy's image there as it loads it
            roomy.setenv("TMPDIR", str(node.folder))
            kiln("deploy", "prod")
        monkeypatch.delenv("VLLM_API_KEY")
        node.wrap_podman(LINK.format(folder=node.folder))
        yield node


def deploy_with(node, fault, is_due, delay=0.0):
    """Deploy, and make the fault once `is_due` holds of the calls so far. Returns all that kiln said."""
    calls, filler = node.folder / "calls", node.folder / "tmp/filler"
    calls.write_text("")
    process = node.launch("deploy", "prod")
    wait_for(lambda: process.poll() is not None or is_due(calls.read_text().splitlines()), pause=0.005)
    time.sleep(delay)
    print(f"{fault} at {calls.read_text().splitlines()[-1][:60]!r}")
    if fault == "kill":
        node.kill(process)
    elif fault == "link":
        (node.folder / "down").touch()
        time.sleep(5)
        (node.folder / "down").unlink()
    else:
        with suppress(OSError):
            filler.write_bytes(bytes(2**23))
    said = finish(process)[1]
    filler.unlink(missing_ok=True)
    return said


def assert_one_server(node, names):
    running = [name for name, state in node.containers().items() if state == "running"]
    others = [name for name in running if name != "kiln-prod.previous" and ".check-" not in name]
    assert sorted(others) == ["kiln-prod", "kiln-prod.proxy"]
    assert node.serving() in names
    assert node.takes(None, "the-key") == ["the-key"]


def test_after_a_fault_at_any_point_the_same_command_leaves_the_right_server(node):
    for seed in range(int(os.environ.get("KILN_TEST_SEEDS", "1"))):
        for fault in ("kill", "link", "disk"):
            chance, before, name = random.Random(f"{fault} {seed}"), node.serving(), f"{fault}-{seed}"
            is_broken, point = chance.random() < 0.4, chance.randrange(1, MOST_CALLS)
            node.release(name, flags="--no-such-flag" if is_broken else "odd:none")
            print(
                deploy_with(node, fault, lambda calls, point=point: len(calls) >= point, chance.random() / 10)
            )
            if fault != "kill":  # kiln has outlived the fault, so the site is up already
                assert node.serving() in (before, name)
            print(attempt("deploy", "prod").err)
            assert_one_server(node, [before if is_broken else name])


def test_the_link_drops_during_the_drain_and_kiln_is_killed_during_a_removal(node):
    node.release("drains", flags="odd:drains")
    kiln("deploy", "prod")
    node.release("B", flags="odd:none")
    deploy_with(node, "link", lambda calls: "stop -t 120 kiln-prod" in calls)
    assert_one_server(node, ["B"])

    node.release("broken", flags="--no-such-flag")
    deploy_with(node, "kill", lambda calls: "rm --force kiln-prod.next" in calls, 0.05)
    attempt("deploy", "prod")
    assert_one_server(node, ["B"])
