"""What evidence may promote, and what may not."""

import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from kiln.deploy.pinning import pinning
from kiln.errors import KilnError
from kiln.formats.launch import Launch
from kiln.gate import evidence as evidences
from kiln.gate.judge import attempts, verdict
from kiln.gate.judge.approval import approve
from kiln.gate.plan import plan_file as plans
from kiln.gate.report import page as reports
from kiln.gate.side import Side
from kiln.release.ledger import ledger_file
from tests.support import ledgers
from tests.support.commands import attempt, refused, report

SAMPLES = Path(__file__).parents[2] / "samples"
LAUNCH = Launch("zai-org/GLM-5.2", "r1")
OLD, NEW = ledgers.digest("old"), ledgers.digest("new")


def facts(gates=("command",), channel="prod", launch=LAUNCH, weights=None, **changes):
    sides = {
        role: Side(role, f"{ledgers.REPOSITORY}@{digest}", {"arm": role}, *its).to_json()
        for role, digest, *its in (("control", OLD, LAUNCH), ("candidate", NEW, launch, weights))
    }
    hardware = {"host": "node", "cpu": "2 x some CPU", "memory_gib": 1, "gpus": []}
    return (
        {"channel": channel, "gates": gates, "hardware": hardware, "plan": asdict(plans.load(None))}
        | sides
        | changes
    )


class Desk:
    """A ledger whose channel is at OLD and demands the command gate, and runs of that gate on NEW."""

    def __init__(self, folder):
        self.root, self.path = (
            folder / "evidence",
            ledgers.write(folder / "releases.jsonl", ledgers.entry("old")),
        )
        self.demand("command")

    def demand(self, *gates):
        pinning.set_policy(self.path, "prod", {"gates": gates or None}, by="test")

    def run(self, status=0, log="", **changes):
        evidence = evidences.begin(self.root, facts(**changes))
        step = evidence / "command/candidate"
        step.write_json("exit.json", {"status": status})
        step.write_text("server.log", log)
        step.write_json("step.json", {"role": "candidate", "failure": None, "began": evidence.path.name})
        notebook, passed = (
            attempts.Notebook(self.path, "prod", OLD, by="test"),
            verdict.judge(evidence).passed,
        )
        evidence.seal(lambda digest: notebook.note(evidence.candidate, digest, passed))
        return evidence

    def approve(self, evidence, digest=NEW):
        return approve(evidences.Evidence(evidence.path), ledger_file.read(self.path).channel("prod"), digest)

    def refusal(self, evidence, digest=NEW):
        with pytest.raises(KilnError) as error:
            self.approve(evidence, digest)
        return str(error.value)


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_good_evidence_is_approved_from_wherever_it_was_copied_to(desk, tmp_path):
    evidence = desk.run()
    copy = evidences.Evidence(Path(shutil.copytree(evidence.path, tmp_path / "copy")))
    (copy.path / "__MACOSX").mkdir()
    for name in (".DS_Store", "._report.html", "command/._candidate", "desktop.ini", "__MACOSX/run.json"):
        (copy.path / name).write_text("left by a reviewer's file manager")
    stored = desk.approve(copy)
    assert (stored["evidence"], stored["control"], stored["gates"]) == (evidence.digest(), OLD, ["command"])


def test_evidence_for_another_digest_or_channel(desk):
    other = ledgers.digest("other")
    assert f"is for {NEW}, not {other}" in desk.refusal(desk.run(), other)
    assert "is for the channel staging, not prod" in desk.refusal(desk.run(channel="staging"))


def test_evidence_against_another_control(desk):
    evidence = desk.run()
    ledgers.write(desk.path, ledgers.entry("hotfix"))
    assert f"measured against {OLD}, but prod is now at {ledgers.digest('hotfix')}" in desk.refusal(evidence)


def test_evidence_against_other_files_under_the_same_revision(desk):
    ledgers.write(desk.path, ledgers.entry("old", weights=ledgers.digest("files")))
    evidence = desk.run(releases=2)
    assert desk.approve(evidence)["gates"] == ["command"]
    ledgers.write(desk.path, ledgers.entry("old", weights=ledgers.digest("newer files")))
    assert "pinned with other weights" in desk.refusal(evidence)


def test_evidence_against_other_weights(desk):
    evidence = desk.run()
    ledgers.write(desk.path, ledgers.entry("old", launch=Launch("zai-org/GLM-5.2", "r2")))
    assert "the model or arguments of prod have changed" in desk.refusal(evidence)


@pytest.mark.parametrize(
    ("change", "edit"),
    [
        ("exit.json has been edited", lambda step: (step / "exit.json").write_text('{"status": 0}')),
        ("server.log has been removed", lambda step: (step / "server.log").unlink()),
        ("more has been added", lambda step: (step / "more").write_text("")),
    ],
)
def test_edited_evidence(desk, change, edit):
    evidence = desk.run(status=1)
    edit(evidence.path / "command/candidate")
    assert change in desk.refusal(evidence)
    assert change in refused("gate", "--recompute", evidence.path)


def test_edited_evidence_whose_checksums_were_made_again(desk):
    evidence = desk.run(status=1)
    (evidence / "command/candidate").write_json("exit.json", {"status": 0})
    evidence.seal(lambda digest: None)
    assert "is not what the ledger noted" in desk.refusal(evidence)
    assert "it has been edited" in refused("promote", "prod", evidence.candidate.image, "--ledger", desk.path)


def test_the_verdict_comes_from_the_raw_files_and_not_from_the_ledger(desk):
    evidence = desk.run(status=1)
    desk.path.write_text(desk.path.read_text().replace('"passed": false', '"passed": true'))
    assert "failed the command gate (exit status: 1" in desk.refusal(evidence)


def test_a_fallback_during_any_gate_fails_it(desk):
    assert "falling back to NCCL" in desk.refusal(desk.run(log="WARNING falling back to NCCL\n"))


def test_a_pass_does_not_outweigh_a_later_failure(desk):
    passed, _ = desk.run(), desk.run(status=1)
    assert "has failed a later run" in desk.refusal(passed)


def setting(value):
    return replace(LAUNCH, env={"A": value})


@pytest.mark.parametrize("ledger", ["of today", "whose gate lines name only a digest"])
def test_one_image_with_two_settings_is_two_candidates(desk, ledger):
    first, second = desk.run(launch=setting("1")), desk.run(status=1, launch=setting("2"))
    if ledger != "of today":
        desk.path.write_text(re.sub(r', "launch": .*', "}", desk.path.read_text()))
    channel = ledger_file.read(desk.path).channel("prod")

    def meant(**env):
        return attempts.latest([desk.root], channel, attempts.Wanted(NEW, Launch(env=env), bool(env))).path

    assert (meant(A="1"), meant(A="2")) == (first.path, second.path)
    assert desk.approve(first)
    with pytest.raises(
        KilnError, match=r"several candidates.*\n  passed .* --env=A=1\n  failed .* --env=A=2$"
    ):
        meant()
    with pytest.raises(KilnError, match="with these settings, but only with"):
        meant(A="3")


def test_other_weights_under_one_revision_are_another_candidate(desk):
    ours, theirs = ledgers.digest("files"), ledgers.digest("other files")
    passed, _ = desk.run(weights=ours), desk.run(status=1, weights=theirs)
    promote = ("promote", "prod", passed.candidate.image, "--ledger", desk.path)
    assert f"--weights={ours}" in refused(*promote)
    assert desk.approve(passed)
    assert "is for other settings" in refused(*promote, "--evidence", passed.path, "--weights", theirs)


def test_nor_does_a_lesser_pass_after_that_failure_bring_it_back(desk):
    desk.demand("accuracy", "command")
    whole, _, lesser = desk.run(gates=["accuracy", "command"]), desk.run(status=1), desk.run()
    assert "has failed a later run" in desk.refusal(whole)
    assert "prod demands accuracy" in desk.refusal(lesser)


def test_a_gate_that_has_failed_cannot_be_left_out(desk):
    desk.demand("accuracy")
    desk.run(status=1, gates=["accuracy", "command"])
    assert "failed the command gate at" in desk.refusal(desk.run(gates=["accuracy"]))
    assert desk.approve(desk.run(gates=["accuracy", "command"]))


@pytest.mark.parametrize(("action", "word"), [("rollback", "rolled back"), ("pin", "replaced")])
@pytest.mark.parametrize("known", [{}, {"releases": 1}])
def test_evidence_from_before_a_release_was_taken_back_does_not_undo_that(desk, action, word, known):
    evidence = desk.run(**known)
    ledgers.write(
        desk.path, ledgers.entry("new", evidence=desk.approve(evidence)), ledgers.entry("old", action)
    )
    assert f"was {word} at" in desk.refusal(evidence)
    assert desk.approve(desk.run(releases=3))


def test_a_rollback_from_another_release_leaves_the_evidence_good(desk):
    evidence = desk.run(releases=1)
    ledgers.write(desk.path, ledgers.entry("hotfix"), ledgers.entry("old", "rollback"))
    assert desk.approve(evidence)


@pytest.mark.parametrize("change", [{"env": {"FAST": "1"}}, {"revision": "r2"}])
def test_version_1_evidence_cannot_vouch_for_what_never_reached_the_start_command(desk, change):
    server = {"runtime": "commands", **dict.fromkeys(("start", "stop", "identify", "logs"), "x")}
    plan = asdict(plans.from_table({"server": server}, "plan"))
    assert desk.approve(desk.run(version=1, plan=plan))
    assert "cannot show" in desk.refusal(desk.run(version=1, plan=plan, launch=replace(LAUNCH, **change)))


def test_every_demanded_gate_must_be_there(desk):
    evidence = desk.run()
    desk.demand("replay", "command")
    assert "prod demands replay," in desk.refusal(evidence)
    desk.demand()
    assert "prod demands startup, fixed-work, accuracy, long-context," in desk.refusal(evidence)


def test_accuracy_is_not_needed_where_the_records_agree(desk):
    desk.demand("accuracy", "command")
    assert desk.approve(desk.run(gates=["accuracy", "command"]))["gates"] == ["accuracy", "command"]


def test_only_the_very_same_run_is_resumed(desk):
    unfinished = evidences.begin(desk.root, facts())
    assert evidences.begin(desk.root, facts()).path == unfinished.path
    assert evidences.begin(desk.root, facts(hardware={"host": "another"})).path != unfinished.path
    assert desk.run().path == unfinished.path
    assert evidences.begin(desk.root, facts()).path != unfinished.path


def test_a_newer_format_is_refused(desk):
    evidence = evidences.begin(desk.root, facts(version=4))
    evidence.seal(lambda digest: None)
    assert "has version 4, and this kiln reads up to 3" in refused("gate", "--recompute", evidence.path)


def test_what_a_server_says_stays_text_in_the_report(desk):
    evidence = desk.run(log="<script>alert(1)</script> falling back\n", channel="a&b")
    page = reports.page(evidence, verdict.judge(evidence))
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "a&amp;b" in page


def test_the_report_leads_with_the_verdict_and_its_reason(desk):
    evidence = desk.run(status=3)
    body = reports.page(evidence, verdict.judge(evidence)).partition("</style>")[2]
    assert re.sub(r"<[^>]*>|\n", "", body).startswith(f"Failed: {NEW[7:19]} for prodCommand: exit status: 3")


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("evidence-*")), ids=lambda path: path.name)
def test_stored_evidence_still_gives_its_verdict(sample):
    recomputed, stored = (
        report("gate", "--recompute", sample),
        evidences.Evidence(sample).json("verdict.json"),
    )
    assert recomputed["passed"] == stored["passed"]
    for ours, theirs in zip(recomputed["gates"], stored["gates"], strict=True):
        assert ours["status"] == theirs["status"]
        assert [(each["name"], each["ok"]) for each in ours["checks"]] == [
            (each["name"], each["ok"]) for each in theirs["checks"]
        ]
        assert all(
            set(old["series"]) <= set(new["series"]) and set(old) <= set(new)
            for old, new in zip(theirs["rows"], ours["rows"], strict=True)
        )
        assert [row["low"] for row in ours["rows"]] == pytest.approx([row["low"] for row in theirs["rows"]])


def test_a_run_that_failed_on_a_check_since_mended_still_fails(tmp_path):
    evidence = evidences.Evidence(Path(shutil.copytree(SAMPLES / "evidence-1-fixed-work", tmp_path / "copy")))
    for gate in ("fixed-work", "accuracy"):
        shutil.rmtree(evidence.path / gate)
    with pytest.raises(KilnError, match="a step of fixed-work is missing"):
        verdict.judge(evidence)
    failed = {"gate": "startup", "status": "failed", "summary": "ranks: rank 0 started more than once"}
    evidence.write_json("verdict.json", {"passed": False, "gates": [failed]})
    assert verdict.judge(evidence).reason == "startup: ranks: rank 0 started more than once"


def damaged(path):
    """Other contents for a file: none, nonsense, and each of its values in turn of another type."""
    yield from (None, "[" * 5000, "[1]", "{}")
    value = json.loads(path.read_text()) if path.suffix == ".json" else None
    for key in list(value)[:16] if isinstance(value, dict) else ():
        for other in ([], 0):
            yield json.dumps(value | {key: other})


def test_recomputing_evidence_that_was_edited_and_sealed_again_never_gives_a_traceback(tmp_path):
    evidence = evidences.Evidence(Path(shutil.copytree(SAMPLES / "evidence-2", tmp_path / "copy")))
    one_of_each = {path.name: path for path in sorted(evidence.path.rglob("*.json"))}
    for unread in ("verdict", "warm-up", "decode", "prefill"):
        del one_of_each[f"{unread}.json"]
    refusals = 0
    for path in one_of_each.values():
        whole = path.read_text()
        for text in list(damaged(path)):
            path.unlink() if text is None else path.write_text(text)
            try:
                verdict.judge(evidences.Evidence(evidence.path))
            except KilnError:
                refusals += 1
        path.write_text(whole)
    assert refusals > 50
    (evidence.path / "run.json").write_text(json.dumps(evidence.run | {"candidate": {"role": 1}}))
    evidence.seal(lambda digest: None)
    assert "run.json is malformed" in attempt("gate", "--recompute", evidence.path).err


def test_a_run_is_resumed_and_a_new_one_comes_last_after_old_runs_are_deleted(desk):
    old, _ = desk.run(), desk.run()
    unfinished = evidences.begin(desk.root, facts())
    shutil.rmtree(old.path)
    assert evidences.begin(desk.root, facts()).path == unfinished.path
    assert evidences.begin(desk.root, facts(gates=["startup"])).path.name.endswith("-4")
