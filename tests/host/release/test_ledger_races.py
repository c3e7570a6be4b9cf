"""Two people at once, and a registry that hangs or has damaged a layer."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.host.deploy.node import finish
from tests.host.release.relay import relay
from tests.host.release.site import opened
from tests.support import oci
from tests.support.commands import kiln, refused, report
from tests.support.ledgers import entry, write


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3] / "src"))
    with opened(tmp_path, monkeypatch) as site:
        yield site


def start(*words, before=""):
    program = f"{before}\nimport sys; from kiln.cli import main; sys.exit(main())"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", program, *words], text=True, **pipes)


def moves():
    return [(line["action"], line["arm"]) for line in report("history", "prod") if "arm" in line]


@pytest.fixture
def held(site):
    """prod is at c, after a and b. Returns a way to begin a command that then waits on the registry."""
    armed, asked, over = threading.Event(), threading.Event(), threading.Event()

    def hang(method, path):
        if armed.is_set():
            armed.clear()
            asked.set()
            over.wait(120)

    def begin(*words):
        armed.set()
        process = start(*words)
        assert asked.wait(120)
        return process, over.set

    with relay(site.registry, hang) as host:
        for arm in "abc":
            kiln("pin", "prod", site.push(arm).replace(site.registry.host, host))
        yield begin
        over.set()


def test_two_rollbacks_at_once_go_back_one_release(held):
    slow, go_on = held("rollback", "prod", "--by=first")
    kiln("rollback", "prod", "--by=second")
    go_on()
    status, said = finish(slow)
    assert (status, "second has just rolled prod back" in said) == (0, True)
    assert moves()[3:] == [("rollback", "b")]


def test_a_rollback_that_was_typed_before_anothers_was_written_joins_it(site):
    write(site.ledger, *map(entry, "abc"))
    slow = start("rollback", "prod", "--offline", before="print(flush=True); input()")
    slow.stdout.readline()
    kiln("rollback", "prod", "--offline")
    assert "goes no further" in slow.communicate("\n")[1]
    assert moves()[3:] == [("rollback", "b")]
    assert finish(start("rollback", "prod", "--offline"))[0] == 0
    assert moves()[4:] == [("rollback", "a")]


def test_a_rollback_does_not_undo_a_pin_that_overtook_it(site, held):
    slow, go_on = held("rollback", "prod")
    kiln("pin", "prod", site.push("d"), "--by=second")
    go_on()
    status, said = finish(slow)
    assert (status, "second moved prod" in said, moves()[-1]) == (1, True, ("pin", "d"))


@pytest.mark.parametrize("command", ["pin", "rollback"])
def test_a_hung_registry_holds_up_no_other_channel(site, held, command):
    for arm in "ab":
        kiln("pin", "acme", site.push(arm))
    hung, go_on = held(
        command, "prod", *([report("history", "prod")[0]["image"]] if command == "pin" else [])
    )
    assert "waiting" not in kiln("rollback", "acme").err
    assert hung.poll() is None
    go_on()
    assert finish(hung)[0] == 0


def test_a_signer_that_is_demanded_while_a_pin_is_checked_is_not_passed_by(site, held):
    slow, go_on = held("pin", "prod", report("history", "prod")[0]["image"])
    kiln("policy", "prod", "--signer", site.key("ours")[1])
    go_on()
    assert "the signer of prod changed" in finish(slow)[1]
    assert moves()[-1] == ("pin", "c")


def test_a_rollback_does_not_go_onto_a_cut_layer(site):
    for arm in "ab":
        kiln("pin", "prod", site.push(arm))
    layer = oci.layer(site.layout("a"), "patches")
    site.registry.blob(layer).write_bytes(site.registry.blob(layer).read_bytes()[:20])
    assert layer in refused("rollback", "prod")
    assert moves()[-1] == ("pin", "b")


def test_an_image_of_eight_ranks_renders_eight_gpus_with_the_registry_down(site):
    layout = oci.make_layout(site.folder / "tp8", "tp8", serve={"args": ["-tp", "8"], "env": {}})
    image = kiln("push", layout, site.repository).last_line
    kiln("pin", "prod", image)
    kiln("pin", "prod", image, "--serve-args=-tp 2 -dp 3")
    kiln("pin", "prod", site.push("a"), "--no-inherit")
    site.registry.stop()
    for name, count in {"prod": 4, "prod~1": 6, "prod~2": 8}.items():
        assert f"--gpus {count} " in kiln("render", name).out
