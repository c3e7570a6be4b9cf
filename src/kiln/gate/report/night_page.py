"""The page of a night: the ranking, its plots, and what each arm changes."""

import shlex
from html import escape
from urllib.parse import quote

from kiln.gate.evidence import FINALISTS, SEAL
from kiln.gate.judge import ranking, standings
from kiln.gate.judge.standings import Standings
from kiln.gate.night import Night
from kiln.gate.report import earlier, markup, night_summary, plots
from kiln.gate.report.page import FILE
from kiln.gate.run import hardware

_STYLES = {standings.WON: "good", standings.FAILED: "bad", standings.LOST: "bad"}


def page(night: Night, result: Standings) -> str:
    winner, channel = result.winner, night.run["channel"]
    title = f"{f'{winner.name} wins' if winner else 'No winner'} for {channel}"
    facts = [
        ("baseline", markup.side(night.baseline)),
        ("hardware", escape(hardware.summary(night.run["hardware"]))),
    ]
    body = [
        markup.table(facts),
        "<h2>Ranking</h2>",
        markup.table(
            [night_summary.HEADING, *(_row(night, row) for row in night_summary.rows(result))],
            "ranking heads",
        ),
        f"<p><small>{escape(night_summary.method(result))}</small></p>",
        f'<div class="plots broad">{"".join(_plots(result))}</div>',
        "<h2>What differs from the baseline</h2>",
        *(
            markup.differences(
                f"<b>{escape(arm.name)}</b> <small>{markup.side(night.arms[arm.name])}</small>",
                night.differences[arm.name],
            )
            for arm in result.arms
        ),
    ]
    if attempts := earlier.read(night):
        rows = [tuple(map(escape, row)) for row in night_summary.earlier_rows(attempts)]
        heading = ("", "run", "arm", "outcome", "throughput", "candidate")
        body += [
            "<h2>Tried before against this baseline</h2>",
            markup.table([heading, *rows], "ranking heads"),
        ]
    command = shlex.join(night_summary.promote_words(night, result))
    return markup.document(title, bool(winner), result.reason, body, command)


def _row(night: Night, row: tuple[str, ...]) -> tuple[str, ...]:
    rank, name, status, *rest = map(escape, row)
    if night.finalist(row[1]).has(SEAL):
        name = f'<a href="{FINALISTS}/{quote(row[1])}/{FILE}">{name}</a>'
    return rank, name, f'<b class="{_STYLES.get(status, "")}">{status}</b>', *rest


def _plots(result: Standings) -> list[str]:
    gains = [
        (arm.name, (arm.gain.low, arm.gain.change, arm.gain.high), arm.measured_in == standings.GATES)
        for arm in result.arms
        if arm.gain
    ]
    starts = [
        (name or "(baseline)", values, False)
        for name in (*(arm.name for arm in result.arms), ranking.BASELINE)
        if (values := [each[name] for each in result.ranking.rounds if name in each])
    ]
    drawn = []
    if gains:
        axis = "solid: measured in the gates; hollow: in screening"
        drawn.append(plots.ranges("Throughput against the baseline", axis, gains, joined=True))
    if starts:
        drawn.append(
            plots.ranges("Each start in screening", "tokens a second at full load", starts, joined=False)
        )
    return drawn
