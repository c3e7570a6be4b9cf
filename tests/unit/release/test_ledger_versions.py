"""Merges by git itself, offline rollbacks, and what each version of the ledger holds."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from kiln.formats.launch import Launch
from kiln.release.ledger import ledger_file
from kiln.release.ledger.entries import DeployEntry, Policy, PolicyEntry, SiteEntry, line_of, now
from tests.support.commands import kiln, refused, report
from tests.support.ledgers import digest, entry

SAMPLES = Path(__file__).parents[2] / "samples"
KEY = json.loads((SAMPLES / "ledger-1.jsonl").read_text().splitlines()[2])["signer"]
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="there is no git on PATH")


def write(path, *entries):
    """Append the lines as they are, as a merge or an earlier kiln might have left them."""
    header = [] if path.exists() else [{"kiln_ledger": 1}]
    with path.open("a") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in [*header, *map(line_of, entries)])
    return path


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_LEDGER", str(tmp_path / "releases.jsonl"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cosign.pub").write_text(KEY)
    return write(tmp_path / "releases.jsonl", entry("a"), entry("b"))


def merge(path, first, second):
    """Two branches each make a change, and git's union merge puts the second's lines last."""
    base = path.read_bytes()
    for name, change in {"base": lambda: None, "ours": first, "theirs": second}.items():
        change()
        shutil.move(path, name)
        path.write_bytes(base)
    subprocess.run(["git", "merge-file", "--union", "ours", "base", "theirs"], check=True)
    shutil.move("ours", path)


def versions(path):
    return [
        line["kiln_ledger"]
        for line in map(json.loads, path.read_text().splitlines())
        if "kiln_ledger" in line
    ]


@needs_git
@pytest.mark.parametrize("order", [1, -1])
def test_a_merge_keeps_one_branchs_signer_and_the_others_gates(path, order):
    changes = [
        lambda: kiln("policy", "prod", "--signer=cosign.pub"),
        lambda: kiln("policy", "prod", "--gates=replay"),
    ]
    merge(path, *changes[::order])
    assert report("policy", "prod") == {
        "channel": "prod",
        "signer": KEY,
        "gates": ["replay"],
        "hardware": None,
        "severity": None,
    }


@needs_git
def test_a_merge_keeps_both_branches_site_settings_and_the_later_of_two(path, monkeypatch):
    def at(time, *flags):
        monkeypatch.setattr("kiln.deploy.pinning.pinning.now", lambda: time)
        kiln("site", "prod", *flags)

    merge(
        path,
        lambda: at("2027-01-02T00:00:00Z", "--port=9002"),
        lambda: at("2027-01-01T00:00:00Z", "--port=9001", "--gpus=8"),
    )
    assert report("status", "prod")["site"] == {"gpus": 8, "port": 9002}


def test_an_older_kilns_merged_policies_are_read_as_written_with_a_warning_until_settled(path):
    write(
        path,
        *(PolicyEntry("", "prod", "", "", policy) for policy in (Policy(KEY), Policy(None, ("replay",)))),
    )
    assert versions(path) == [1]
    assert "also drops the signer" in kiln("status").err
    kiln("policy", "prod", "--no-signer")
    assert kiln("status").err == ""


@needs_git
@pytest.mark.parametrize("choice", "ac")
def test_an_older_pin_after_a_newer_rollback_is_never_deployed_until_somebody_chooses(path, choice):
    older = entry("c", time="2026-01-02T04:00:00Z")
    merge(path, lambda: kiln("rollback", "prod", "--offline"), lambda: write(path, older))
    for command in (["status"], ["render", "prod"], ["history", "prod"]):
        assert "stands after a newer rollback" in kiln(*command).err
    assert f"--to {digest('a')[7:19]}` takes the newer" in refused("deploy", "prod")
    kiln("rollback", "prod", "--offline", "--to", digest(choice))
    status = report("status", "prod")
    assert (status["arm"], status["warnings"]) == (choice, [])


def test_a_clock_that_ran_ahead_neither_freezes_later_times_nor_outranks_later_lines(path):
    began = now()
    write(path, entry("c", time="2999-01-01T00:00:00Z"))
    write(
        path, SiteEntry("2500-01-01T00:00:00Z", "prod", "", "", {"port": 1}, after=("2999-01-01T00:00:00Z",))
    )
    assert began <= report("rollback", "prod", "--offline")["time"] <= now()
    kiln("site", "prod", "--port=2")
    status = report("status", "prod")
    assert (status["arm"], status["site"], status["warnings"]) == ("b", {"port": 2}, [])


def test_a_rollback_passes_over_a_release_that_did_not_come_up(path):
    def deployed(name, outcome):
        return DeployEntry("", "prod", "", "", str(entry(name).image), outcome, None, {})

    write(path, entry("c"), entry("b", "rollback"), deployed("b", "failed"), entry("c", "rollback"))
    assert report("rollback", "prod", "--offline")["arm"] == "a"
    write(path, entry("b"), deployed("b", "deployed"), entry("d"))
    assert report("rollback", "prod", "--offline")["arm"] == "b"


def test_a_rollback_from_a_release_happens_once_however_many_ask(path):
    write(path, entry("c"))
    for _ in range(2):
        assert report("rollback", "prod", "--offline", "--from", digest("c")[7:14])["arm"] == "b"


def test_a_late_alert_does_not_deploy_a_pin_that_came_after_the_bad_release(path):
    write(path, entry("c"))
    nowhere = f"--host=unix://{path.parent}/no-runtime"
    said = kiln("rollback", "prod", "--from", digest("b"), "--offline", "--deploy", nowhere)
    assert "no server has been restarted" in said.err
    assert report("history", "prod")[-1]["digest"] == digest("c")


def test_an_offline_rollback_is_marked_and_does_not_get_around_a_signer(path):
    kiln("policy", "prod", "--signer=cosign.pub")
    assert "never seen that key's signature" in refused("rollback", "prod", "--offline")
    signer = report("status", "prod", "--ledger", SAMPLES / "ledger-1.jsonl")["signer"]
    write(path, entry("c", signer=signer), entry("d"))
    assert report("rollback", "prod", "--offline")["unchecked"] == ["blobs", "record", "signature"]
    assert "not checked: blobs record signature" in kiln("history", "prod").out


def test_an_older_ledger_gains_one_header_and_keeps_its_lines(path):
    before = path.read_bytes()
    kiln("site", "prod", "--port=9000")
    kiln("site", "prod", "--port=9001")
    assert path.read_bytes().startswith(before + b'{"kiln_ledger": 3}\n')
    assert versions(path) == [1, 3]


def test_the_sample_of_version_3_still_reads():
    book = ledger_file.read(SAMPLES / "ledger-3.jsonl")
    prod, acme = book.channel("prod"), book.channel("acme")
    assert (prod.pinned().arm, prod.pinned().gpus, prod.warnings) == ("A", 4, [])
    assert prod.pinned().profile == ("--shutdown-timeout", "100")
    assert (prod.history[-1].action, prod.history[-1].after) == ("stop", ("2036-01-02T03:04:05Z",))
    assert (prod.site.gpu_ids, prod.site.secret_env) == (["4", "5", "6", "7"], ["HTTPS_PROXY"])
    assert (acme.site.replicas, acme.site.priority_class, acme.site.no_api_key) == (2, "serving", True)


def test_the_sample_of_version_2_still_reads():
    sample = SAMPLES / "ledger-2.jsonl"
    prod = ledger_file.read(sample).channel("prod")
    assert {line.action for line in prod.history} == {
        "pin",
        "rollback",
        "policy",
        "site",
        "weights",
        "deploy",
    }
    assert (prod.pinned().arm, prod.pinned().unchecked, prod.is_deployed) == ("A", ("blobs", "record"), True)
    assert list(prod.listing(prod.pinned()).files) == ["config.json", "model.gguf"]
    assert (prod.policy.gates, prod.site.bind, prod.warnings) == (("startup",), "0.0.0.0", [])
    assert [line.gpus for line in prod.releases if line.bundle] == [8]
    assert "failed: it exited" in kiln("history", "prod", "--ledger", sample).out


def test_a_secret_is_refused_but_a_ledger_that_holds_one_opens_and_rolls_back(path):
    assert "AWS_SECRET_KEY is a secret" in refused(
        "pin", "prod", "127.0.0.1:1/glm:1", "--env", "AWS_SECRET_KEY=x", status=2
    )
    write(path, entry("c", launch=Launch(env={"AWS_SECRET_KEY": "from-before"})), entry("d"))
    assert "from-before" not in kiln("rollback", "prod", "--offline").out
    assert "--env AWS_SECRET_KEY=from-before" in kiln("render", "prod").out


@pytest.mark.parametrize(
    ("action", "change", "named"),
    [
        ("site", {"settings": {"prot": 1}}, "did you mean port?"),
        ("site", {"settings": {"port": "9000"}}, "--port must be a whole number"),
        ("weights", {"files": {"a": {"sha256": "0" * 64}}}, "does not have its digest"),
        ("deploy", {"outcome": "fine"}, "outcome cannot be"),
        ("policy", {"changes": ["singer"]}, "changes cannot be"),
        ("pin", {"gpus": True}, "gpus cannot be"),
        ("pin", {"bundle": {"file": "a.tar"}}, "must have a file and a config"),
    ],
)
def test_a_damaged_line_of_version_2_is_named(path, action, change, named):
    lines = map(json.loads, (SAMPLES / "ledger-2.jsonl").read_text().splitlines())
    path.write_text(
        path.read_text() + json.dumps(next(line for line in lines if line.get("action") == action) | change)
    )
    assert named in refused("status").partition("line 4: ")[2]


def seeded(number):
    return entry("b", launch=Launch(args=(f"--seed={number}",)), time=f"2026-01-03T00:00:0{number}Z")


def test_releases_of_one_image_are_told_apart_by_their_time(path):
    write(path, seeded(1), seeded(2), seeded(3))
    for _ in range(2):
        assert report("rollback", "prod", "--offline", "--from", digest("b"))["args"] == ["--seed=2"]
    assert "names 4 releases" in kiln("rollback", "prod", "--offline", "--to", digest("b")).err
    assert report("rollback", "prod", "--offline", "--to", seeded(3).time)["args"] == ["--seed=3"]
    assert "did not move at" in refused("rollback", "prod", "--to", seeded(4).time)


def test_a_merge_of_two_pins_of_one_image_can_be_settled_either_way(path):
    write(path, seeded(2), seeded(1))
    assert f"--to {seeded(2).time}` takes the newer" in refused("deploy", "prod")
    assert report("rollback", "prod", "--offline", "--to", seeded(2).time)["args"] == ["--seed=2"]
    assert report("status", "prod")["warnings"] == []


@pytest.mark.parametrize("time", ["Jan 2, 2026", "31/01/2026", "01/02/2026"])
def test_a_time_that_was_edited_by_hand_outranks_no_later_line_and_loses_to_no_earlier(path, time):
    kiln("site", "prod", "--port=1")
    write(path, SiteEntry(time, "prod", "ops", "", {"port": 2}), entry("c", time=time))
    assert report("site", "prod")["port"] == 2
    assert report("site", "prod", "--port=3")["port"] == 3
    assert report("status", "prod")["warnings"] == []


def test_a_signer_is_one_whole_key_and_a_new_channel_is_named(path):
    key = path.with_name("cosign.pub")
    key.write_text(KEY, encoding="utf-16")
    assert "prdo is a new channel" in kiln("policy", "prdo", "--signer", key).err
    first, body, _, *rest = KEY.splitlines(keepends=True)
    key.write_text("".join([first, body, *rest]))
    assert "cut short" in refused("policy", "prod", "--signer", key)
    key.write_text(KEY + KEY.replace(body[-9:], "AAAAAAAA\n"))
    assert "holds 2 keys" in refused("policy", "prod", "--signer", key)


def test_status_and_history_show_what_tells_releases_of_one_image_apart(path):
    write(path, seeded(1), seeded(2))
    assert [line.strip() for line in kiln("status").out.splitlines()[-2:]] == [
        f"rollback to  {seeded(1).image}",
        "with args --seed=1",
    ]
    assert "args --seed=1, by" in kiln("history", "prod").out
