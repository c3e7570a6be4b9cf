"""The reports' plots, as inline SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape

from kiln.gate.judge.compare import Row
from kiln.gate.side import BASELINE, CANDIDATE

_WIDTH, _HEIGHT = 320, 220
_TOP, _BOTTOM, _RIGHT = 14, _HEIGHT - 36, _WIDTH - 14


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(
        start + (end - start) * ((value - low) / (high - low) if high > low else 0.5), 1
    )


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" class="{style}"/>'


def _figure(title: str, axis: str, shapes: Sequence[str], width: int = _WIDTH, height: int = _HEIGHT) -> str:
    drawing = "".join([*shapes, _text(width / 2 + 20, height - 4, axis)])
    svg = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{drawing}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"


def points(title: str, axis: str, values: dict[str, list[tuple[int, float]]]) -> str:
    """Each role's (x, y) points, joined. The roles differ in shape as well as in colour."""
    xs = sorted({x for role in values.values() for x, _ in role})
    ys = [y for role in values.values() for _, y in role]
    pad = (max(ys) - min(ys)) * 0.1 or 1
    low, high = max(0, min(ys) - pad), max(ys) + pad
    across, up = _scale(xs[0], xs[-1], 62, _RIGHT), _scale(low, high, _BOTTOM, _TOP)
    shapes = [_text(across(x), _BOTTOM + 15, str(x)) for x in xs[:: len(xs) // 13 + 1]]
    for tick in (low + (high - low) * quarter / 4 for quarter in range(5)):
        label = f"{tick:,.0f}" if high - low > 20 else f"{tick:,.1f}"
        shapes += [_line(52, up(tick), _WIDTH, up(tick), "grid"), _text(48, up(tick) + 4, label, "end")]
    for role in (BASELINE, CANDIDATE):
        placed = [(across(x), up(y)) for x, y in sorted(values[role])]
        shapes.append(f'<polyline class="{role}" points="{" ".join(f"{x},{y}" for x, y in placed)}"/>')
        corner = 4 if role == CANDIDATE else 0
        shapes += [
            f'<rect class="{role}" x="{x - 3.5:.1f}" y="{y - 3.5:.1f}" width="7" height="7" rx="{corner}"/>'
            for x, y in placed
        ]
    return _figure(title, axis, shapes)


def intervals(title: str, rows: Sequence[Row]) -> str:
    """Each row's gain and its interval, to the right where the candidate is the better."""
    reach = min(1.0, 1.1 * max(max(abs(row.low), abs(row.high), row.series.margin) for row in rows)) or 0.01
    across = _scale(-reach, reach, 172, _RIGHT - 6)
    shapes = [_line(across(0), _TOP, across(0), _BOTTOM, "zero")]
    shapes += [
        _text(across(tick), _BOTTOM + 15, f"{tick:+.0%}" if tick else "0") for tick in (-reach, 0, reach)
    ]
    for index, row in enumerate(rows):
        y = round(_TOP + (_BOTTOM - _TOP) * (index + 0.5) / len(rows), 1)
        sign = 1 if row.series.higher_is_better else -1
        low, middle, high = (
            across(max(-reach, min(reach, sign * x))) for x in (row.low, row.change, row.high)
        )
        margin = across(-row.series.margin)
        shapes += [
            _text(164, y + 4, f"{row.series.metric}, {row.series.workload}", "end"),
            _line(margin, y - 7, margin, y + 7, "margin"),
            _line(low, y, high, y, CANDIDATE),
            f'<circle class="{CANDIDATE}" cx="{middle}" cy="{y}" r="3.5"/>',
        ]
    return _figure(title, "right is better; the red tick is the margin", shapes)


def ranges(title: str, axis: str, rows: Sequence[tuple[str, Sequence[float], bool]], *, joined: bool) -> str:
    """A row for each name: its values, and whether to draw them solid.

    If they are `joined` they are a gain between the ends of its interval. Otherwise each is a dot.
    """
    width, left, bottom = 480, 130, _TOP + 22 * len(rows)
    values = [value for _, each, _ in rows for value in each] + [0.0] * joined
    low, high = min(values), max(values)
    span = high - low or abs(high) / 10 or 0.01
    step = min(s for n in (1, 2, 5, 10) if (s := n * 10 ** math.floor(math.log10(span / 5))) >= span / 5)
    first, last = math.floor(low / step), math.floor(high / step) + 1
    across, shapes = _scale(first * step, last * step, left, width - 24), []
    for tick in (number * step for number in range(first, last + 1)):
        label = f"{100 * tick:+g}%".replace("+0%", "0") if joined else f"{tick:,g}"
        style = "zero" if joined and not tick else "grid"
        shapes += [
            _line(across(tick), _TOP, across(tick), bottom, style),
            _text(across(tick), bottom + 15, label),
        ]
    for index, (name, each, solid) in enumerate(rows):
        y, style = _TOP + 22 * index + 11, CANDIDATE if solid else "faint"
        shapes.append(_text(left - 10, y + 4, name if len(name) < 19 else f"{name[:8]}…{name[-9:]}", "end"))
        shapes += [_line(across(each[0]), y, across(each[-1]), y, style)] * joined
        shapes += [
            f'<circle class="{style}" cx="{across(x)}" cy="{y}" r="4"/>'
            for x in (each[1:2] if joined else each)
        ]
    return _figure(title, axis, shapes, width, bottom + 36)
