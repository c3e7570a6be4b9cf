"""A gated release on its way to other channels and sites, all with bundles and no registry."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import zstandard

from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.gate import evidence as evidences
from kiln.gate.judge import attempts
from kiln.gate.side import Side
from kiln.gate.travel.parcel import Parcel
from kiln.release.ledger.entries import DeployEntry, StopEntry
from kiln.release.oci import bundle
from kiln.release.oci.image import Image
from kiln.release.weights import listing
from tests.support import ledgers, oci
from tests.support.commands import kiln, refused, report
from tests.unit.gate.test_gate_evidence import facts

SITE = ("--ledger", "site/releases.jsonl")
WON = Launch("glm", None, ("--seed=1", "--port=9000"), {"FAST": "1"})


@pytest.fixture
def promoted(tmp_path, monkeypatch):
    """`staging` has moved from old.tar to new.tar, on evidence from four H200s. Its line is returned."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KILN_LEDGER", raising=False)
    Path("site").mkdir()
    Path("weights.txt").write_text(f"{oci.sha256(b'{}')}  config.json\n")
    old, new = (
        report("export", oci.make_layout(tmp_path / n, n), f"{n}.tar")["digest"] for n in ("old", "new")
    )
    kiln("pin", "staging", "old.tar", "--model=glm")
    for channel in ("staging", "fresh", "prod"):
        kiln("policy", channel, "--gates=command")
    weights = listing.load(Path("weights.txt"))
    sides = {
        "control": Side("control", f"localhost/kiln@{old}", {}, Launch("glm")),
        "candidate": Side("candidate", f"localhost/kiln@{new}", {}, WON, weights.digest),
    }
    hardware = {"gpus": ["NVIDIA H200, GPU-0, 143771 MiB, 580.95.05, 700.00 W"] * 4}
    run = facts(
        channel="staging", hardware=hardware, **{role: side.to_json() for role, side in sides.items()}
    )
    evidence = evidences.begin(Path("evidence"), run)
    evidence.write_json(evidences.WEIGHTS, weights.files)
    for name, text in {
        "exit.json": '{"status": 0}',
        "step.json": '{"role": "candidate", "failure": null}',
        "server.log": "",
    }.items():
        (evidence / "command/candidate").write_text(name, text)
    notebook = attempts.Notebook(Path("releases.jsonl"), "staging", old)
    evidence.seal(lambda digest: notebook.note(sides["candidate"], digest, passed=True))
    return report("promote", "staging", "new.tar", "-m", "for our eyes")


def release_of(line):
    return [line[key] for key in ("digest", "model", "args", "env", "weights")]


def test_another_channel_gets_the_settings_weights_and_evidence_and_keeps_its_own_port(promoted):
    assert (promoted["env"], promoted["weights"]) == (WON.env, listing.load(Path("weights.txt")).digest)
    fresh = report("pin", "fresh", "--from", "staging")
    assert release_of(fresh) == release_of(promoted)
    assert fresh["evidence"] == {"from": "staging", **promoted["evidence"], "hardware": "4 x NVIDIA H200"}

    kiln("pin", "acme", "old.tar", "--model=glm", "--serve-args=--port 8443")
    assert report("status", "acme")["behind"] == {"channel": "staging", "releases": 1}
    assert report("pin", "acme", "--from", "staging")["args"] == ["--seed=1", "--port", "8443"]
    assert [each["behind"] for each in report("status")] == [None] * 4

    kiln("rollback", "staging")
    assert "staging, which has rolled back from this release" in kiln("status", "acme").out
    assert report("status", "staging")["behind"] is None
    assert "is another image" in refused("pin", "acme", "new.tar", "--from", "staging")
    assert "no setting" in refused("pin", "acme", "--from", "staging", "--env=A=1", status=2)


def test_a_partial_bundle_carries_the_same_to_a_site_with_its_own_ledger(promoted):
    kiln("export", "staging", "fix.tar", "--base", "staging~1")
    assert Path("fix.tar").stat().st_size < Path("new.tar").stat().st_size / 5
    assert Parcel.decode(bundle.Bundle(Path("fix.tar")).release(), "it").release.reason == ""
    assert "Import that release first" in refused("pin", "prod", "--from", "fix.tar", *SITE)
    kiln("import", "old.tar", *SITE)
    Path("old.tar").unlink()
    for ledger in (SITE[1], "far.jsonl"):
        kiln("policy", "prod", "--gates=command", "--ledger", ledger)

    pinned = report("pin", "prod", "--from", "fix.tar", *SITE)

    assert release_of(pinned) == release_of(promoted)
    assert pinned["evidence"] == {"from": "staging", **promoted["evidence"]}
    [kept] = Path("site/evidence/carried").glob("[!.]*")
    assert report("gate", "--recompute", kept)["evidence"] == promoted["evidence"]["evidence"]
    kiln("verify", "prod", *SITE)
    kiln("export", "prod", "onward.tar", *SITE)
    assert (
        report("pin", "prod", "--from", "onward.tar", "--ledger", "far.jsonl")["evidence"]
        == pinned["evidence"]
    )


@pytest.mark.parametrize(
    ("policy", "objection"),
    [
        ("--hardware=4 x NVIDIA H200", None),
        ("--hardware=any", None),
        ("--hardware=8 x NVIDIA H100", "it was made on 4 x NVIDIA H200, and prod has 8 x NVIDIA H100"),
        ("--gates=replay,command", "it lacks the demanded replay"),
    ],
)
def test_the_sites_policy_says_whether_the_evidence_counts(promoted, policy, objection):
    kiln("export", "staging", "release.tar")
    for each in ("--gates=command", policy):
        kiln("policy", "prod", each, *SITE)
    pinned = kiln("pin", "prod", "--from", "release.tar", "--json", *SITE)
    assert bool(json.loads(pinned.out)["evidence"]) == (objection is None)
    assert (objection or "") in pinned.err


def test_by_default_a_site_that_has_gated_takes_evidence_only_from_its_own_kind_of_hardware(promoted):
    ledgers.write(Path("releases.jsonl"), ledgers.entry("own", evidence={"hardware": "8 x NVIDIA H100"}))
    assert report("pin", "prod", "--from", "staging")["evidence"] is None


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (
            lambda it: replace(it, release=replace(it.release, launch=Launch("glm"))),
            "is not that of the release",
        ),
        (
            lambda it: replace(it, evidence=it.evidence | {"command/candidate/exit.json": b"{}"}),
            "has been edited",
        ),
        (lambda it: replace(it, evidence={"../../escaped": b""}), "is not a file inside its evidence"),
        (lambda it: replace(it, weights=None), "its parts do not agree"),
    ],
)
def test_a_bundle_whose_parts_do_not_belong_together_pins_nothing(promoted, forge, message):
    kiln("export", "staging", "release.tar")
    source = bundle.Bundle(Path("release.tar"))
    forged = forge(Parcel.decode(source.release(), "it")).encode()
    bundle.write(Image(source, source.digest), Path("forged.tar"), release=forged)
    assert message in refused("pin", "prod", "--from", "forged.tar", *SITE)
    assert not [path for path in Path("site").rglob("*") if path.is_file()]


def test_the_sample_of_a_bundles_release_still_reads():
    parcel = Parcel.decode((Path(__file__).parents[2] / "samples/parcel-1.zst").read_bytes(), "the sample")
    assert (parcel.release.launch, list(parcel.weights.files)) == (WON, ["config.json"])
    assert parcel.release.evidence["evidence"] == f"sha256:{oci.sha256(parcel.evidence['SHA256SUMS'])}"


def test_a_release_of_a_newer_kiln_is_refused():
    with pytest.raises(KilnError, match="has schema 2"):
        Parcel.decode(zstandard.compress(b'{"schema": 2}\n'), "it")


def test_status_says_what_was_pinned_and_what_ran_at_a_time(tmp_path):
    def at(hour):
        return f"2026-01-02T{hour:02}:00:00Z"

    def deploy(hour, name, outcome):
        return DeployEntry(at(hour), "prod", "ops", "", str(ledgers.entry(name).image), outcome, None, {})

    path = ledgers.write(
        tmp_path / "releases.jsonl",
        *(ledgers.entry("a", time=at(1)), deploy(2, "a", "deployed")),
        *(ledgers.entry("b", time="2030-01-01T00:00:00Z"), deploy(4, "b", "failed")),  # a clock was ahead
        *(deploy(5, "b", "deployed"), StopEntry(at(6), "prod", "ops", "")),
    )
    found = [report("status", "prod", "--at", at(hour), "--ledger", path) for hour in (0, 1, 2, 4, 5, 6)]
    assert [(each.get("arm"), each["ran"] and each["ran"]["arm"], bool(each["doubt"])) for each in found] == [
        (None, None, False),
        ("a", None, False),
        ("a", "a", False),
        ("b", "a", True),
        ("b", "b", False),
        ("b", None, False),
    ]
    assert f"ANOTHER release ran, since {at(2)}" in kiln("status", "--at", at(4), "--ledger", path).out


def test_a_demand_for_a_scan_binds_every_way_in_but_a_rollback(promoted, monkeypatch):
    monkeypatch.delenv("KILN_ADVISORIES", raising=False)
    for channel in ("staging", "acme"):
        kiln("policy", channel, "--refuse-new=high")
    assert "must be scanned" in refused("pin", "acme", "--from", "staging")
    kiln("rollback", "staging")
    assert "must be scanned" in refused("promote", "staging", "new.tar")


def test_evidence_that_could_not_promote_on_a_channel_does_not_count_there(promoted):
    pinned = kiln("pin", "strict", "--from", "staging", "--json")
    assert json.loads(pinned.out)["evidence"] is None
    assert "it lacks the demanded startup, fixed-work, accuracy, long-context" in pinned.err


@pytest.mark.parametrize("left", [None, b"something else", "old.tar", "partial.tar"])
def test_a_channel_is_read_from_the_sites_own_copy_when_the_file_that_was_pinned_is_gone(promoted, left):
    kiln("import", "new.tar")
    kiln("export", "new.tar", "partial.tar", "--base", "old.tar")
    Path("new.tar").unlink()
    if left:
        Path("new.tar").write_bytes(left if isinstance(left, bytes) else Path(left).read_bytes())
    assert report("verify", "staging")["left_out"] == 0
    assert report("pin", "acme", "--from", "staging")["digest"] == promoted["digest"]


def test_a_partial_export_does_not_replace_the_bundle_that_it_is_made_from(promoted):
    before = Path("new.tar").read_bytes()
    assert "name another file" in refused("export", "staging", "new.tar", "--base", "old.tar", status=2)
    assert Path("new.tar").read_bytes() == before


def test_importing_an_image_again_loses_nothing_that_the_site_keeps_with_it(promoted):
    kiln("export", "staging", "release.tar")
    Path("site/bundles").mkdir()
    Path("site/bundles/.gitignore").write_text("*.tar\n")
    kept = kiln("import", "release.tar", *SITE).last_line
    kiln("import", "new.tar", *SITE)
    assert release_of(report("pin", "prod", "--from", kept, *SITE)) == release_of(promoted)
    assert Path("site/bundles/.gitignore").read_text() == "*.tar\n"

    signed = bundle.Bundle(Path(__file__).parents[2] / "samples/bundle-2-attested.tar")
    whole, bare = Image(signed, signed.digest), Image(signed, signed.digest)
    bare.signatures = bare.attestations = None
    bundle.write(bare, Path("bare.tar"))
    kiln("import", signed.name, *SITE)
    again = Image(bundle.Bundle(Path(kiln("import", "bare.tar", *SITE).last_line)), signed.digest)
    assert again.signatures.layers == whole.signatures.layers
    assert again.attestations.layers == whole.attestations.layers


@pytest.mark.parametrize(
    ("given", "message"),
    [(["new.tar"], "every arm has an image"), (["--weights=weights.txt"], "no arm would run on")],
)
def test_what_no_arm_of_a_plan_would_use_is_refused(promoted, given, message):
    arm = '[[arms]]\nname = "a"\nimage = "old.tar"\nmodel = "other"\n'
    Path("plan.toml").write_text(f'command.run = "true"\n{arm}')
    assert message in refused("gate", "staging", *given, "--plan=plan.toml", "--estimate", status=2)
