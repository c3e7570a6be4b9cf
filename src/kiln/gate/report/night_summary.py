"""A night's ranking, as JSON and for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from kiln.formats.schema import Json
from kiln.gate.judge.standings import UNCONFIRMED, WON, Standing, Standings
from kiln.gate.night import Night
from kiln.gate.report import earlier
from kiln.system.text import columns, printable

HEADING = ("", "arm", "outcome", "stage", "throughput", "interval", "why")
_DIFFERENCES_SHOWN = 6


def promote_words(night: Night, result: Standings) -> list[str]:
    if not (winner := result.winner):
        return []
    words = ["kiln", "promote", night.run["channel"], "--arm", winner.name]
    reused = any(each["arm"] == winner.name != each["same_as"] for each in earlier.read(night))
    return words + ["--evidence", f"evidence/{night.path.name}"] * reused


def to_json(night: Night, result: Standings) -> Json:
    def arm(rank: int, standing: Standing) -> Json:
        side, fields = night.arms[standing.name], asdict(standing)
        gain = fields.pop("gain") or dict.fromkeys(("change", "low", "high"))
        candidate = {"image": side.image, **side.launch.to_json(), "weights": side.weights}
        return {"rank": rank, **fields, **gain, **candidate, "differences": night.differences[standing.name]}

    return {
        "passed": bool(result.winner),
        "finished": result.is_finished,
        "reason": result.reason,
        "winner": result.winner and result.winner.name,
        "better": result.better,
        "spread": result.ranking.spread(),
        "arms": [arm(rank, standing) for rank, standing in enumerate(result.arms, 1)],
        "earlier": earlier.read(night),
    }


def rows(result: Standings) -> Iterator[tuple[str, ...]]:
    """Under HEADING."""
    standing = [arm.name for arm in result.arms if arm.status in (WON, UNCONFIRMED)]
    for rank, arm in enumerate(result.arms, 1):
        gain, tied = arm.gain, [name for name in arm.tied_with if name in standing and arm.name in standing]
        figures = (f"{gain.change:+.1%}", f"{gain.low:+.1%} to {gain.high:+.1%}") if gain else ("", "")
        reason = "it passed every gate" if arm.status == WON else arm.reason
        tie = f"; it cannot be told apart from {', '.join(tied)}" if tied else ""
        yield str(rank), arm.name, arm.status, arm.stage, *figures, reason + tie


def method(result: Standings) -> str:
    ranking = result.ranking
    basis = (
        "the plan's screening.spread" if ranking.spread() == ranking.least_spread else "as seen in this run"
    )
    return (
        "Throughput is at full load, against the baseline's. An arm that reached the gates has their "
        "figure, from starts that had no part in choosing it. The others have 95% intervals from screening, "
        f"for a spread between starts of {ranking.spread():.1%} ({basis})."
    )


def earlier_rows(attempts: Sequence[earlier.Attempt]) -> Iterator[tuple[str, ...]]:
    for each in attempts:
        arm = (each["arm"] or "") + (f" (now {each['same_as']})" if each["same_as"] else "")
        change = "" if each["change"] is None else f"{each['change']:+.1%}"
        yield each["time"][:10], each["run"], arm, each["status"], change, each["candidate"]


def lines(night: Night, result: Standings) -> Iterator[str]:
    outcome = "PASSED" if result.winner else "FAILED" if result.is_finished else "UNFINISHED"
    yield printable(f"{outcome}: {result.reason}")
    yield from ["", *columns([HEADING, *rows(result)], "", right=(4,))]
    yield from ["", *textwrap.wrap(method(result), 100)]
    yield from ["", "What differs from the baseline"]
    listed = []
    for arm in result.arms:
        found = [f"{kind} {name}: {change}" for kind, name, change in night.differences[arm.name]]
        if (more := len(found) - _DIFFERENCES_SHOWN) > 1:
            found[_DIFFERENCES_SHOWN:] = [f"and {more} more, which the page and --json list"]
        listed += [("" if number else arm.name, line) for number, line in enumerate(found or ["nothing"])]
    yield from columns(listed)
    if attempts := earlier.read(night):
        yield from ["", "Tried before against this baseline", *columns(earlier_rows(attempts))]
