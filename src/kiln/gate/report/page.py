"""The page of one candidate's way through the gates."""

from html import escape

from kiln.gate.evidence import Evidence
from kiln.gate.judge import figures, schedule
from kiln.gate.judge.compare import TOO_NOISY, WORSE, Row
from kiln.gate.judge.outcome import FAILED, Outcome
from kiln.gate.judge.verdict import Verdict
from kiln.gate.measure import kernel_time
from kiln.gate.report import markup, plots
from kiln.gate.run import hardware
from kiln.gate.side import BASELINE, CANDIDATE, ROLE_NAMES

FILE = "report.html"


def page(evidence: Evidence, verdict: Verdict) -> str:
    run, candidate = evidence.run, evidence.candidate
    name = candidate.arm or candidate.short_digest
    title = f"{'Passed' if verdict.passed else 'Failed'}: {name} for {run['channel']}"
    facts = [
        (f'<span class="{CANDIDATE}">&#9679; candidate</span>', markup.side(candidate)),
        (f'<span class="{BASELINE}">&#9632; baseline</span>', markup.side(evidence.baseline)),
        ("hardware", escape(hardware.summary(run["hardware"]))),
    ]
    if verdict.unseen:
        facts.append(
            ("not seen", escape(f"{', '.join(verdict.unseen)}: the candidate's server did not show it"))
        )
    rows = [row for outcome in verdict.outcomes for row in outcome.rows]
    body = [
        markup.table(facts),
        "<h2>Gates</h2>",
        markup.table(map(_gate, verdict.outcomes)),
        *(_comparison(evidence, rows) if rows else ()),
        *_kernel_time(evidence, verdict.kernel_ms),
    ]
    if "differences" in run:
        body += ["<h2>What differs</h2>", markup.differences("from the baseline", run["differences"])]
    return markup.document(title, verdict.passed, verdict.reason[:1].upper() + verdict.reason[1:], body)


def _gate(outcome: Outcome) -> tuple[str, str]:
    style = "bad" if outcome.status == FAILED else "good" if outcome.satisfied else ""
    marks = {True: "&#10003;", False: '<b class="bad">&#10007;</b>', None: "&ndash;"}
    checks = "".join(
        f"<li><small>{marks[check.ok]}&nbsp;{escape(check.name)}: {escape(check.detail)}</small></li>"
        for check in outcome.checks
        if not outcome.summary.endswith(check.detail) or len(check.detail) < 10
    )
    verdict = f'<b class="{style}">{outcome.status}</b> &nbsp;{escape(outcome.summary)}'
    return escape(outcome.gate), f"{verdict}<ul>{checks}</ul>"


def _comparison(evidence: Evidence, rows: list[Row]) -> list[str]:
    plan = evidence.plan.fixed_work
    step_labels = {figures.step_label(streams): streams for streams in plan.steps}
    whole = [row for row in rows if row.series.workload not in step_labels]
    headline = {BASELINE: iter(rows[0].series.baseline), CANDIDATE: iter(rows[0].series.candidate)}
    starts = len(rows[0].series.baseline) + len(rows[0].series.candidate)
    in_order: dict[str, list[tuple[int, float]]] = {BASELINE: [], CANDIDATE: []}
    for number, role in enumerate(schedule.roles(plan, starts), 1):
        in_order[role].append((number, next(headline[role])))
    drawn = [
        plots.intervals("Gain over the baseline", [row for row in whole if row.series.required]),
        plots.points("Throughput at full load, tok/s", "start, in order", in_order),
    ]
    if steps := [(step_labels[row.series.workload], row) for row in rows if row not in whole]:
        by_streams = {
            BASELINE: [(n, row.baseline) for n, row in steps],
            CANDIDATE: [(n, row.candidate) for n, row in steps],
        }
        drawn.append(plots.points("Throughput at each step, tok/s", "streams", by_streams))
    heading = ("", "", "baseline", "candidate", "change", f"{1 - 2 * rows[0].tail:.1%} interval", "")
    shown = [row for row in rows if row in whole or row.verdict == WORSE]
    return [
        f"<h2>Fixed work: {plan.streams} streams, "
        f"{plan.input_tokens:,} tokens in and {plan.output_tokens:,} out</h2>",
        f'<div class="plots">{"".join(drawn)}</div>',
        markup.table([heading, *map(_figures, shown)], "figures"),
    ]


def _kernel_time(evidence: Evidence, found: kernel_time.Table) -> list[str]:
    missing = kernel_time.why_missing(evidence)
    parts = ["<h2>Kernel time, ms</h2>"] if found or missing else []
    rows = [
        (phase, f"{ROLE_NAMES[role]}, rank {rank}", times)
        for phase in kernel_time.loads(evidence.plan.fixed_work)
        for role, phases in found.items()
        for rank, times in phases.get(phase, {}).items()
    ]
    if rows:
        heading = ("", "", *kernel_time.CATEGORIES, "all")
        cells = ((phase, escape(who), *_shares(list(times.values()))) for phase, who, times in rows)
        parts.append(markup.table([heading, *cells], "figures"))
    return [*parts, f"<p>Not recorded: {escape(missing)}</p>"] if missing else parts


def _shares(times: list[float]) -> list[str]:
    total = sum(times)
    return [*(f"{time:,.1f} <small>{time / (total or 1):.0%}</small>" for time in times), f"{total:,.1f}"]


def _figures(row: Row) -> tuple[str, ...]:
    series = row.series
    interval = f"{row.amount(row.low)} to {row.amount(row.high)}"
    said = "not shown to be worse" if row.verdict == TOO_NOISY and not row.unsettled else row.verdict
    cells = (f"{row.baseline:,.1f}", f"{row.candidate:,.1f}", row.amount(row.change), interval, said)
    return tuple(map(escape, (series.workload, f"{series.metric}, {series.unit}", *cells)))
