"""A deploy that is killed, interrupted or overtaken leaves a server running, or can simply be repeated."""

import os
import signal

import pytest

from tests.host.deploy.node import LONG, SETTLED, finish, wait_for
from tests.host.deploy.node.fixtures import *  # noqa: F403
from tests.support.commands import kiln, refused, report

# podman itself, except that kiln is killed just after the call that matches.
TRIPWIRE = """$PODMAN "$@"
status=$?
case "$*" in $(cat {folder}/trip 2> /dev/null))
    rm {folder}/trip
    if [ -e {folder}/command ]; then kill -9 "$(cat {folder}/command)"; fi
    if [ -e {folder}/worker ]; then kill -9 $PPID; fi
esac
exit $status
"""
STAGES = [
    "run *",
    "create *",
    "stop * kiln-prod",
    "start *",
    "rm --force kiln-prod",
    "rename kiln-prod.next *",
]
# It listens on another port than kiln asks, so it is never healthy and never exits.
HANGS = "--port 8001"


@pytest.fixture
def killed_at(node):
    folder = node.folder / "tripwire"
    folder.mkdir()
    node.wrap_podman(TRIPWIRE.format(folder=folder))

    def run(stage, *words, victims=("command", "worker")):
        for name in ("command", "worker"):
            (folder / name).unlink(missing_ok=True)
        (folder / "trip").write_text(stage)
        process = node.launch(*words)
        for name in victims:
            (folder / name).write_text(str(process.pid))
        outcome = finish(process)
        assert not (folder / "trip").exists(), outcome
        return outcome[0]

    return run


def outcomes():
    return [line["outcome"] for line in report("history", "prod") if line["action"] == "deploy"]


@LONG
def test_after_kill_9_at_any_stage_the_same_rollback_goes_one_release_back(node, killed_at):
    node.store_site()
    for number in range(len(STAGES) + 1):
        node.release(f"r{number}", flags="odd:none")
    kiln("deploy", "prod")
    for number, stage in reversed(list(enumerate(STAGES))):
        assert killed_at(stage, "rollback", "prod", "--deploy") == -signal.SIGKILL
        kiln("rollback", "prod", "--deploy")
        assert (node.serving(), report("status", "prod")["arm"]) == (f"r{number}", f"r{number}"), stage
        assert node.containers() == SETTLED, stage
    assert outcomes() == ["deployed"] * (len(STAGES) + 1)


def test_a_switch_ends_well_unaided_when_either_of_its_processes_is_killed(node, killed_at):
    node.store_site()
    node.release("A", flags="odd:none")
    kiln("deploy", "prod")

    node.release("B", flags="--no-such-flag")
    assert killed_at("stop * kiln-prod", "deploy", "prod", victims=["command"]) == -signal.SIGKILL
    wait_for(lambda: outcomes() == ["deployed", "failed", "deployed"])
    assert (node.serving(), report("status", "prod")["arm"]) == ("A", "A")

    node.release("C", flags="odd:none")
    assert killed_at("stop * kiln-prod", "deploy", "prod", victims=["worker"]) == 0
    assert node.serving() == "C"


def test_a_release_that_hangs_gives_way_to_ctrl_c_and_to_a_rollback(node):
    node.store_site()
    node.release("A", flags="odd:none")
    kiln("deploy", "prod")
    node.release("B", flags=HANGS)

    def hanging_deploy():
        process = node.launch("deploy", "prod")
        wait_for(lambda: node.containers().get("kiln-prod.next") == "running")
        return process

    process = hanging_deploy()
    os.killpg(process.pid, signal.SIGINT)
    status, said = finish(process)
    assert (status, node.serving(), report("status", "prod")["arm"]) == (1, "A", "B"), said

    process = hanging_deploy()
    kiln("rollback", "prod", "--deploy")
    assert finish(process)[0] == 1
    assert (node.serving(), report("status", "prod")["arm"]) == ("A", "A")
    assert outcomes() == ["deployed", "interrupted", "interrupted", "deployed"]


def test_a_first_release_that_never_loads_is_given_up_and_the_lack_of_a_server_is_said(node):
    node.store_site("--load-timeout=10", "--no-proxy")
    node.release("A", flags=HANGS)
    message = refused("deploy", "prod")
    assert "not healthy within 10 s" in message
    assert "NOTHING IS SERVING prod: there is no old release" in message
    assert (node.containers(), outcomes()) == ({}, ["failed"])
