import codecs
import json
from pathlib import Path

import pytest

from kiln.deploy.pinning import pinning
from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.release.ledger import ledger_file
from kiln.release.ledger.channel import Channel
from tests.support.commands import kiln, refused, report
from tests.support.ledgers import REPOSITORY, digest, entry, write

SAMPLE = Path(__file__).parents[2] / "samples" / "ledger-1.jsonl"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_LEDGER", str(tmp_path / "releases.jsonl"))
    return tmp_path / "releases.jsonl"


def walk_back(moves):
    """The arms that repeated rollbacks visit. `a` pins a, `-` rolls back, and `<a` rolls back to a."""
    channel = Channel("prod")
    for move in moves.split():
        name = channel.back(1).arm if move == "-" else move.lstrip("<")
        channel.apply(entry(name, "pin" if move.isalpha() else "rollback"))
    visited = [channel.current.arm]
    while before := channel.back(1):
        channel.apply(entry(before.arm, "rollback"))
        visited.append(channel.current.arm)
    return " ".join(visited)


@pytest.mark.parametrize(
    ("moves", "expected"),
    [
        ("a b c", "c b a"),
        ("a b c -", "b a"),
        ("a b - c", "c a"),
        ("a b a", "a b"),
        ("a b c b", "b c a"),
        ("a b - b", "b a"),
        ("a b c d <b", "b a"),
        ("a b c - <c", "c b a"),
    ],
)
def test_each_rollback_goes_further_back_and_never_to_what_was_abandoned(moves, expected):
    assert walk_back(moves) == expected


def test_new_weights_on_the_same_image_are_a_release_of_their_own(path):
    write(path, entry("a"), entry("a", launch=Launch("zai-org/GLM-5.2", "r2")))
    assert ledger_file.read(path).channel("prod").back(1).launch.revision == "r1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (Launch(), Launch("zai-org/GLM-5.2", "r1")),
        (Launch(revision="r2"), Launch("zai-org/GLM-5.2", "r2")),
        (Launch("other"), Launch("other")),
    ],
)
def test_the_model_is_inherited_but_a_revision_stays_with_its_model(given, expected):
    current = entry("a", launch=Launch("zai-org/GLM-5.2", "r1", ("--seed=1",), {"A": "1"}))
    assert pinning.inherit(given, current) == expected


def test_the_sample_of_version_1_still_reads():
    prod = report("status", "prod", "--ledger", SAMPLE)
    assert (prod["action"], prod["digest"], prod["revision"]) == ("rollback", digest("stock"), "r1")
    assert prod["rollback_to"] == f"{REPOSITORY}@{digest('by hand')}"
    assert prod["policy"]["gates"] == ["startup", "fixed-work"]
    history = kiln("history", "prod", "--ledger", SAMPLE).out
    assert "no record, model zai-org/GLM-5.2 at r1, ungated" in history
    assert "r1, gated, by" in history
    assert f"{digest('default')[7:19]} passed against" in history
    assert [line[2:32] for line in history.splitlines() if line[0] == "*"] == [
        "2026-01-02T03:04:05Z  rollback"
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", " \n\n").encode(),
    ],
    ids=["crlf", "bom", "bom and crlf", "utf-16", "no last newline", "blank lines"],
)
def test_a_ledger_reads_the_same_however_it_was_saved_and_only_grows(path, saved):
    before = saved(SAMPLE.read_text())
    path.write_bytes(before)
    expected = report("history", "prod", "--ledger", SAMPLE)
    assert report("history", "prod") == expected
    write(path, entry("next", reason="naïve"))
    assert path.read_bytes().startswith(before)
    assert report("history", "prod") == [*expected, entry("next", reason="naïve").report()]


def test_new_lines_keep_the_files_line_ending_mode_and_link(path, tmp_path):
    real = tmp_path / "real.jsonl"
    real.write_bytes(SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    real.chmod(0o640)
    path.symlink_to(real)
    write(path, entry("next"))
    assert path.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert (
        real.read_bytes().count(b"\r\n")
        == real.read_bytes().count(b"\n")
        == SAMPLE.read_text().count("\n") + 2  # the line, and its version's header
    )


@pytest.mark.parametrize(
    "reason", ['two\nlines "quoted" \\', "\u2028\x85\x0b", "\x1b[2J", "\udcff", "<<<<<<< x"]
)
def test_any_reason_stays_on_its_line_and_off_the_terminals_controls(path, reason):
    write(path, entry("a", reason=reason))
    assert path.read_bytes().count(b"\n") == 2
    assert report("status", "prod")["reason"] == reason
    assert all(line.isprintable() for line in (kiln("status").out + kiln("history", "prod").out).split("\n"))


def line(**changes):
    return json.dumps(entry("a").to_json() | changes)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ("<<<<<<< HEAD", "merge-conflict mark"),
        ("=======", "merge-conflict mark"),
        (">>>>>>> theirs", "merge-conflict mark"),
        (line()[:80], "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"kiln_ledger": 4}', "version 4, and this kiln reads up to 3; upgrade kiln"),
        (line(action="pun"), "the action is 'pun'"),
        (line(singer="x"), "unknown key 'singer'"),
        (line(reason=None), "reason cannot be None"),
        (line(args=[1]), "only text"),
        (line(args=["\0"]), "only text"),
        (line(channel="a b"), "not a channel name"),
        (line(image=f"{REPOSITORY}:latest"), "has no digest"),
        ('{"action": "pin"}', "is missing"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_written_after_it(path, bad, named):
    write(path, entry("a"))
    before = path.read_text() + bad + "\n"
    path.write_text(before)
    for command in (["status"], ["history", "prod"], ["rollback", "prod"], ["policy", "prod", "--no-signer"]):
        message = refused(*command)
        assert f"{path}, line 3: " in message
        assert named in message
    assert path.read_text() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_line_that_could_not_be_read_back_is_never_written(path):
    with pytest.raises(KilnError, match="evidence cannot be"):
        write(path, entry("a", evidence="not an object"))
    assert not path.exists()


def test_what_another_users_killed_run_left_behind_is_cleared(path):
    leftover = path.with_name(f".{path.name}.partial")
    leftover.write_text("half of a much longer ledger" * 100)
    leftover.chmod(0o444)
    write(path, entry("a"))
    assert report("status", "prod")["arm"] == "a"
    assert list(path.parent.iterdir()) == [path]


def test_another_kind_of_file_is_not_taken_for_a_ledger(path):
    path.write_text('{"name": "package"}\n')
    assert "not a kiln ledger" in refused("status")


def test_both_sides_of_a_merge_read_as_one_history(path, tmp_path):
    ours, theirs = (
        write(tmp_path / "ours", entry("a")),
        write(tmp_path / "theirs", entry("b", channel="acme")),
    )
    path.write_bytes(ours.read_bytes() + theirs.read_bytes())
    assert [(item["channel"], item["arm"]) for item in report("status")] == [("acme", "b"), ("prod", "a")]


@pytest.mark.parametrize("twin", ["Acme-Corp", "acme_corp", "acme-corp."])
def test_a_channel_spelt_almost_like_another_is_not_begun_and_not_read_silently(path, twin):
    write(path, entry("a", channel="acme-corp"))
    assert "has a channel acme-corp" in refused("pin", twin, "127.0.0.1:1/glm:1")
    path.write_text(path.read_text() + line(channel=twin))
    assert f"has both acme-corp and {twin}" in kiln("status", "acme-corp").err


def test_unknown_channels_and_releases_are_named(path):
    assert f"there is no ledger at {path}" in refused("status", "prod")
    assert report("status") == []
    write(path, entry("a"))
    assert "no channel prdo; it has prod" in refused("rollback", "prdo")
    assert "no earlier release" in refused("rollback", "prod")
    assert "was never at" in refused("rollback", "prod", "--to", digest("b"))
    assert "--to takes a digest" in refused("rollback", "prod", "--to", "latest", status=2)


def test_a_policy_changes_only_in_the_part_that_is_named(path, tmp_path):
    key = tmp_path / "cosign.pub"
    pem = report("policy", "prod", "--ledger", SAMPLE)["signer"]
    key.write_bytes(codecs.BOM_UTF8 + pem.replace("\n", "\r\n").encode())
    kiln("policy", "prod", "--signer", key)
    assert report("policy", "prod", "--gates", "replay, startup") == {
        "hardware": None,
        "severity": None,
        "channel": "prod",
        "signer": pem,
        "gates": ["startup", "replay"],
    }
    assert report("policy", "prod", "--no-signer")["gates"] == ["startup", "replay"]
    assert report("policy", "prod", "--gates", "default")["gates"] is None
    assert "no gate 'speed'" in refused("policy", "prod", "--gates", "speed", status=2)
    key.write_text(pem.replace("PUBLIC", "ENCRYPTED SIGSTORE PRIVATE"))
    assert "is not a public key" in refused("policy", "prod", "--signer", key)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["glm:latest"], "names no registry"),
        (["library/glm:latest"], "names no registry"),
        ([REPOSITORY], "names no image"),
        ([f"https://{REPOSITORY}:1"], "is a URL"),
        ([f"{REPOSITORY}@sha256:abc"], "bad digest"),
        (["registry.example.com/GLM:1"], "lower-case"),
        (["127.0.0.1:1/glm:1", "--env", "HF_TOKEN=x"], "HF_TOKEN is a secret"),
        (["127.0.0.1:1/glm:1", "--serve-args=--api-key x"], "--api-key is a secret"),
        (["127.0.0.1:1/glm:1", "--serve-args=--x 'open"], "cannot be split"),
        (["127.0.0.1:1/glm:1", "--env", "A"], "NAME=VALUE"),
    ],
)
def test_bad_usage_of_pin_is_named_before_anything_is_touched(path, words, named):
    assert named in refused("pin", "prod", *words, status=2)
    assert not list(path.parent.iterdir())
