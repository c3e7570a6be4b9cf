"""Two kilns at once, and copies of the ledger that differ. Each kiln has its own TMPDIR."""

import shutil
import subprocess
import sys
import time

from tests.host.deploy.node import LONG, SETTLED, finish, wait_for
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.support.commands import kiln, refused, report

SMALL = "odd:none"
# A gate's hold on the lock, as another machine's would look.
GATE = """
from kiln.deploy import lock
from kiln.deploy.client import Client
from kiln.deploy.nodes.lock_stores import Volumes
lock._place, lock.RENEW_SECONDS = lambda: "elsewhere", 0.5
with lock.held(Volumes(Client(["podman"]), "kiln-prod"), lock.GATE):
    print(flush=True)
    input()
"""


def launch(node, *words):
    (own := node.folder / f"tmp-{time.monotonic_ns()}").mkdir()
    return node.launch(*words, TMPDIR=str(own))


def test_two_deploys_take_turns_and_neither_a_gate_nor_a_stale_ledger_is_overridden(node):
    node.store_site()
    node.release("A", flags=SMALL)
    kiln("deploy", "prod")
    node.release("B", flags=SMALL)
    stale = shutil.copy(node.ledger, node.folder / "stale.jsonl")
    both = [finish(process) for process in [launch(node, "deploy", "prod") for _ in range(2)]]
    assert sorted((status, "switching to" in said) for status, said in both) == [(0, False), (0, True)]
    assert (node.serving(), node.containers()) == ("B", SETTLED)

    kiln("rollback", "prod", "--deploy")
    assert "is out of date" in refused("deploy", "prod", "--ledger", stale)
    with subprocess.Popen(
        [sys.executable, "-c", GATE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as gate:
        gate.stdout.readline()
        assert "`kiln gate` has the GPUs" in refused("deploy", "prod", "--restart")
        gate.communicate(b"\n")
    assert node.serving() == "A"


def test_a_rollback_waits_neither_for_a_completion_that_hangs_nor_for_a_pull_that_stalls(node):
    """Neither ever ends, so a rollback that waited would run out of time. benchmarks/deploy.py times this."""
    node.store_site("--load-timeout=3600")
    node.release("A", flags=SMALL)
    node.release("B", flags=SMALL)
    kiln("deploy", "prod")
    node.release("hangs", flags="odd:hangs")
    # From a machine whose ledger will not show the rollback.
    hanging = launch(
        node, "deploy", "prod", "--ledger", shutil.copy(node.ledger, node.folder / "theirs.jsonl")
    )
    wait_for(lambda: "a completion hangs" in node.log("kiln-prod.next"), pause=0.3)
    assert "taking over" in kiln("rollback", "prod", "--deploy").err
    assert (finish(hanging)[0], node.serving(), node.containers()["kiln-prod"]) == (1, "B", "running")

    stalls = node.release("stalls", flags=SMALL)
    node.wrap_podman(
        f'[ "$*" = "pull {stalls}" ] && touch {node.folder}/stalled && exec sleep 3600\nexec $PODMAN "$@"'
    )
    with launch(node, "deploy", "prod") as stalled:
        try:
            wait_for((node.folder / "stalled").exists)
            kiln("rollback", "prod", "--deploy", "--to", report("history", "prod")[1]["digest"])
            assert node.serving() == "A"
        finally:
            node.kill(stalled)


@LONG
def test_a_repeated_rollback_goes_past_a_release_that_cannot_start(node):
    node.store_site()
    for name, flags in {"A": SMALL, "broken": "--no-such-flag", "C": SMALL}.items():
        node.release(name, flags=flags)
    kiln("deploy", "prod")
    refused("rollback", "prod", "--deploy")
    assert node.serving() == "C"
    kiln("rollback", "prod", "--deploy")
    assert node.serving() == "A"
