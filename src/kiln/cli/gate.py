"""Measure a candidate against a channel's pinned release, and keep the evidence for `kiln promote`.

The pinned release is stopped while the gates run, unless this is a spare node, and is started
again however they end.
Run the same command again to resume an interrupted run.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from kiln.cli import _options
from kiln.errors import KilnError, UsageError
from kiln.gate import promotion
from kiln.gate.evidence import Evidence
from kiln.gate.judge import verdict
from kiln.gate.plan import plan_file
from kiln.gate.report import page
from kiln.gate.run import runner
from kiln.release.oci.names import Reference
from kiln.release.weights import listing
from kiln.system.text import printable, table

GROUP = "gate"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", nargs="?", metavar="CHANNEL")
    parser.add_argument("image", nargs="?", metavar="REPO@sha256:DIGEST", help="the candidate")
    parser.add_argument("--plan", type=Path, metavar="FILE", help="what differs from the production plan")
    parser.add_argument(
        "--evidence",
        type=Path,
        metavar="FOLDER",
        help="where runs are kept (default: evidence, beside the ledger)",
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
    of_a_run = (
        args.channel,
        args.plan,
        args.evidence,
        args.model,
        args.model_revision,
        args.serve_args,
        args.env,
        args.weights,
    )
    if (args.print_plan or args.recompute) and any(of_a_run):
        raise UsageError(
            "--print-plan and --recompute take no channel, image or plan, and no setting of a run"
        )
    if args.print_plan:
        print(plan_file.default_text(), end="")
        return 0
    if args.recompute:
        evidence = Evidence(args.recompute)
        evidence.verify()
        return _show(evidence, verdict.judge(evidence), args.json)
    if not args.image:
        raise UsageError("name a channel and a candidate: kiln gate CHANNEL REPO@sha256:DIGEST")
    job = promotion.job(
        args.ledger,
        args.channel,
        Reference.parse(args.image),
        plan_path=args.plan,
        root=args.evidence,
        launch=_options.launch(args),
        plain_http=args.plain_http,
        weights=listing.load(args.weights) if args.weights else None,
    )
    if args.estimate:
        estimate = runner.estimate(job)
        if args.json:
            _options.print_json(asdict(estimate))
        else:
            print(estimate.describe())
        return 0
    finish = promotion.gate(args.ledger, job, reason=args.reason, by=args.by)
    status = _show(finish.evidence, finish.verdict, args.json)
    if finish.problems:
        raise KilnError(finish.problems[0])
    return status


def _show(evidence: Evidence, result: verdict.Verdict, as_json: bool) -> int:
    facts = {
        "channel": evidence.run["channel"],
        "candidate": evidence.candidate.image,
        "control": evidence.baseline.image,
        "evidence": evidence.digest(),
        "folder": str(evidence.path),
        "report": str(evidence.path / page.FILE),
    }
    if as_json:
        _options.print_json(facts | result.to_json())
    else:
        print(printable(f"{'PASSED' if result.passed else 'FAILED'}: {result.reason}"), end="\n\n")
        table(((each.gate, each.status, each.summary) for each in result.outcomes), "", widths=(12, 9))
        print()
        shown = {key: facts[key] for key in ("candidate", "evidence", "report")}
        unseen = ", ".join(result.unseen) or None
        table([("baseline", evidence.baseline.image), *shown.items(), ("not seen", unseen)], "", widths=(12,))
    return 0 if result.passed else 1
