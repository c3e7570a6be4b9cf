"""Measure candidates against a channel's pinned release, and keep the evidence for `kiln promote`.

Name one candidate, or give the plan [[arms]], which are ranked in one run.
The pinned release is stopped while the gates run, unless this is a spare node, and is started
again however they end.
Run the same command again to resume an interrupted run.
"""

import argparse
import shlex
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from kiln.cli import _options
from kiln.errors import KilnError, UsageError
from kiln.formats.schema import Json
from kiln.gate import job as jobs
from kiln.gate.evidence import SEAL, Evidence
from kiln.gate.judge import standings, verdict
from kiln.gate.night import Night
from kiln.gate.plan import plan_file
from kiln.gate.report import night_summary, page
from kiln.gate.run import downtime, runner
from kiln.gate.run.deadline import Deadline
from kiln.release.oci import site_bundles
from kiln.release.weights import listing
from kiln.system import times
from kiln.system.text import printable, table

GROUP = "gate"
_OF_A_RUN = "channel plan evidence arm back_by model model_revision serve_args env weights reason by"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", nargs="?", metavar="CHANNEL")
    parser.add_argument("image", nargs="?", metavar="REPO@sha256:DIGEST", help="the candidate, or its bundle")
    parser.add_argument(
        "--plan",
        action=_options.Once,
        type=Path,
        metavar="FILE",
        help="what differs from the production plan",
    )
    parser.add_argument(
        "--evidence",
        type=Path,
        metavar="FOLDER",
        help="where runs are kept (default: evidence, beside the ledger)",
    )
    parser.add_argument(
        "--arm", action="append", default=[], metavar="NAME", help="run only this arm of the plan; repeatable"
    )
    parser.add_argument(
        "--back-by",
        metavar="TIME",
        help="when production must be serving again, as in 07:00 or 2026-01-02T07:00",
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--print-plan", action="store_true", help="print the production plan, and do no more"
    )
    instead.add_argument(
        "--recompute",
        type=Path,
        metavar="FOLDER",
        help="check one run's files and work out its verdict again",
    )
    instead.add_argument(
        "--estimate", action="store_true", help="say how long production would be down, and do no more"
    )
    _options.add_launch(parser)
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FOLDER_OR_LIST",
        help="the checkpoint, or its list (default: the channel's, if the model and revision stay)",
    )
    _options.add_authorship(parser)
    _options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if (args.print_plan or args.recompute) and any(getattr(args, name) for name in _OF_A_RUN.split()):
        raise UsageError(
            "--print-plan and --recompute take no channel, image or plan, and no setting of a run"
        )
    if args.print_plan and args.json:
        raise UsageError("--print-plan prints TOML, and takes no --json")
    if args.print_plan:
        print(plan_file.default_text(), end="")
        return 0
    if args.recompute:
        kept = Night(args.recompute) if Night(args.recompute).has(Night.HEADER) else Evidence(args.recompute)
        kept.verify()
        return _show(kept, args)
    if not args.channel:
        raise UsageError("name a channel and a candidate: kiln gate CHANNEL REPO@sha256:DIGEST")
    back_by = None if args.back_by is None else times.parse(args.back_by, "--back-by", ahead=True)
    job = jobs.make(
        args.ledger,
        args.channel,
        site_bundles.source_of(args.image) if args.image else None,
        plan_path=args.plan,
        root=args.evidence,
        launch=_options.launch(args),
        names_settings=bool(args.serve_args or args.env),
        weights=listing.load(args.weights) if args.weights else None,
        only=args.arm,
        plain_http=args.plain_http,
    )
    if args.estimate:
        _show_estimate(downtime.estimate(job), back_by, args)
        return 0
    finish = runner.run(job, back_by=back_by, reason=args.reason, by=args.by)
    if isinstance(finish.records, Evidence) and not finish.records.has(SEAL):
        raise KilnError(
            "; ".join(["the time ran out before a verdict; the same command goes on", *finish.problems])
        )
    status = _show(finish.records, args)
    if finish.problems:
        raise KilnError(finish.problems[0])
    return status


def _show_estimate(estimate: downtime.Estimate, back_by: datetime | None, args: argparse.Namespace) -> None:
    facts, lines = dict.fromkeys(("back_by", "in_time", "spare_s")), [estimate.describe()]
    if back_by:
        spare_s = round(Deadline(back_by, estimate.down, estimate.load_s).spare_s(estimate.seconds))
        moment, margin = times.utc(back_by), downtime.span(abs(spare_s))
        facts = {"back_by": moment, "in_time": spare_s > 0, "spare_s": spare_s}
        lines.append(
            f"it would end by {moment}, with about {margin} to spare"
            if spare_s > 0
            else f"it would NOT end by {moment}: it needs about {margin} more to reach a verdict"
        )
    _options.print_result(args, asdict(estimate) | facts, *lines)


def _show(kept: Evidence | Night, args: argparse.Namespace) -> int:
    with kept.reading():
        facts = {
            "channel": kept.run["channel"],
            "control": kept.baseline.image,
            "evidence": kept.digest() if kept.has(SEAL) else None,
            "folder": str(kept.path),
            "report": str(kept.path / page.FILE),
        }
        passed = _show_night(kept, facts, args) if isinstance(kept, Night) else _show_one(kept, facts, args)
    return 0 if passed else 1


def _show_night(night: Night, facts: Json, args: argparse.Namespace) -> bool:
    result = standings.of(night)
    if words := night_summary.promote_words(night, result):
        if args.evidence or args.recompute or "--evidence" in words:
            words[5:] = ["--evidence", str(night.path)]
        words += ["--ledger", str(args.ledger)] * (args.ledger != Path("releases.jsonl"))
        words += ["--plain-http"] * args.plain_http
    promote = shlex.join(words) or None
    if args.json:
        _options.print_json(facts | {"promote": promote} | night_summary.to_json(night, result))
    else:
        print(*night_summary.lines(night, result), "", sep="\n")
        table([("baseline", facts["control"]), ("report", facts["report"]), ("promote", promote)], "")
    return bool(result.winner)


def _show_one(evidence: Evidence, facts: Json, args: argparse.Namespace) -> bool:
    result, facts = verdict.judge(evidence), facts | {"candidate": evidence.candidate.image}
    if args.json:
        _options.print_json(facts | result.to_json())
    else:
        print(printable(f"{'PASSED' if result.passed else 'FAILED'}: {result.reason}"), end="\n\n")
        table(((each.gate, each.status, each.summary) for each in result.outcomes), "", widths=(12, 9))
        print()
        shown = [(key, facts[key]) for key in ("candidate", "evidence", "report")]
        unseen = ", ".join(result.unseen) or None
        table([("baseline", facts["control"]), *shown, ("not seen", unseen)], "", widths=(12,))
    return result.passed
