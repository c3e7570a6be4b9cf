"""The one-page report: a single HTML file with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterable
from html import escape

from kiln.gate.evidence import Evidence
from kiln.gate.judge import figures
from kiln.gate.judge.compare import TOO_NOISY, WORSE, Row
from kiln.gate.judge.outcome import FAILED, Outcome
from kiln.gate.judge.verdict import Verdict
from kiln.gate.measure import kernel_time
from kiln.gate.report import plots
from kiln.gate.run import schedule
from kiln.gate.run.side import BASELINE, CANDIDATE, ROLE_NAMES, Side

FILE = "report.html"
_STYLE = """
body { font: 13px/1.35 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 1000px; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 20px; margin: 0 0 .4em } h2 { font-size: 15px; margin: 1.1em 0 .3em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: 2px 10px 2px 0; border-top: 1px solid #e3e6ea }
td { overflow-wrap: anywhere } th, .figures td { white-space: nowrap; font-variant-numeric: tabular-nums }
.verdict { border-left: 5px solid; padding: .5em .9em; margin-bottom: 1em; background: #f5f7f9 }
.verdict p { font-size: 15px; color: #1c2127; margin: .2em 0; overflow-wrap: anywhere } .wide { overflow-x: auto }
.figures td + td { text-align: right } .figures td:last-child { padding-left: 10px } .figures tr:first-child td { font-weight: 600 }
ul { list-style: none; padding: 0; margin: .2em 0 }
small { color: #59626d; font-size: 12px } .good { color: #176c37 } .bad { color: #b3261e }
.plots { display: flex; flex-wrap: wrap; gap: 12px; margin: .6em 0 } figure { flex: 1 1 280px; margin: 0; max-width: 400px }
figcaption { font-weight: 600 } svg text { font-size: 11px; fill: #59626d }
.control { color: #6b7480; stroke: #6b7480; fill: #6b7480 } .candidate { color: #0b62d6; stroke: #0b62d6; fill: #0b62d6 }
polyline.control, polyline.candidate { fill: none } line.candidate { stroke-width: 2 }
.grid { stroke: #e3e6ea } .zero { stroke: #6b7480 } .margin { stroke: #b3261e }
@media print { body { zoom: .7; margin: 0; max-width: none } }
"""  # noqa: E501


def page(evidence: Evidence, verdict: Verdict) -> str:
    run, candidate = evidence.run, evidence.candidate
    title = f"{'Passed' if verdict.passed else 'Failed'}: {candidate.short_digest} for {run['channel']}"
    facts = [
        (f'<span class="{CANDIDATE}">&#9679; candidate</span>', escape(_side(candidate))),
        (f'<span class="{BASELINE}">&#9632; baseline</span>', escape(_side(evidence.baseline))),
        ("hardware", escape(_hardware(evidence))),
    ]
    if verdict.unseen:
        facts.append(
            ("not seen", escape(f"{', '.join(verdict.unseen)}: the candidate's server did not show it"))
        )
    rows = [row for outcome in verdict.outcomes for row in outcome.rows]
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<style>{_STYLE}</style>",
            f'<div class="verdict {"good" if verdict.passed else "bad"}"><h1>{escape(title)}</h1>',
            f"<p>{escape(verdict.reason[:1].upper() + verdict.reason[1:])}</p></div>",
            _table(facts),
            "<h2>Gates</h2>",
            _table(map(_gate, verdict.outcomes)),
            *(_comparison(evidence, rows) if rows else ()),
            *_kernel_time(evidence, verdict.kernel_ms),
            "<p><small>The raw files lie beside this page. "
            "<code>kiln gate --recompute FOLDER</code> "
            "checks them and works the verdict out again.</small></p></html>\n",
        ]
    )


def _table(rows: Iterable[tuple[str, ...]], style: str = "") -> str:
    """Its cells are HTML already."""
    lines = (
        f"<tr><th>{head}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>" for head, *cells in rows
    )
    return f'<div class="wide"><table class="{style}">\n' + "\n".join(lines) + "\n</table></div>"


def _side(side: Side) -> str:
    notes = [(side.record or {}).get("arm", "no record"), side.launch.model, side.launch.revision]
    notes += [*side.launch.args, *(f"{name}={value}" for name, value in side.launch.env.items())]
    return f"{side.image} ({', '.join(filter(None, notes))})"


def _hardware(evidence: Evidence) -> str:
    machine = evidence.run["hardware"]
    gpus = Counter(line.partition(",")[0] for line in machine["gpus"])
    parts = [
        *(f"{count} x {name}" for name, count in gpus.items()),
        machine["cpu"],
        f"{machine['memory_gib']} GiB",
    ]
    here = f"{', '.join(parts)} ({machine['host']})"
    return f"{machine['server']}; measured from {here}" if "server" in machine else here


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
        _table([heading, *map(_figures, shown)], "figures"),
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
        parts.append(_table([heading, *cells], "figures"))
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
