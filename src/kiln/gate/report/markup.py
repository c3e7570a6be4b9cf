"""What the reports' pages share. Each is a single HTML file with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape

from kiln.gate.side import Side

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
.ranking td:nth-child(-n+6) { white-space: nowrap } .ranking td:last-child { min-width: 18em; white-space: normal } .heads tr:first-child td { font-weight: 600 }
.broad figure { max-width: 640px; flex-basis: 420px } .faint { stroke: #6b7480; fill: #fff; stroke-width: 1.5 }
pre { background: #fff; color: #1c2127; padding: .4em .6em; margin: .5em 0 0; white-space: pre-wrap; overflow-wrap: anywhere; user-select: all }
summary { cursor: pointer; padding: 2px 0; overflow-wrap: anywhere } details table { margin: .2em 0 .8em 1.2em; width: auto }
.grid { stroke: #e3e6ea } .zero { stroke: #6b7480 } .margin { stroke: #b3261e }
@media print { body { zoom: .7; margin: 0; max-width: none } }
"""  # noqa: E501


def document(title: str, passed: bool, reason: str, body: Iterable[str], command: str | None = None) -> str:
    """`body` is HTML already."""
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<style>{_STYLE}</style>",
            f'<div class="verdict {"good" if passed else "bad"}"><h1>{escape(title)}</h1>',
            f"<p>{escape(reason)}</p>{f'<pre>{escape(command)}</pre>' if command else ''}</div>",
            *body,
            "<p><small>The raw files lie beside this page. "
            "<code>kiln gate --recompute FOLDER</code> "
            "checks them and works the verdict out again.</small></p></html>\n",
        ]
    )


def table(rows: Iterable[tuple[str, ...]], style: str = "") -> str:
    """Its cells are HTML already."""
    lines = (
        f"<tr><th>{head}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>" for head, *cells in rows
    )
    return f'<div class="wide"><table class="{style}">\n' + "\n".join(lines) + "\n</table></div>"


def side(side: Side) -> str:
    notes = [(side.record or {}).get("arm", "no record"), side.launch.model, side.launch.revision]
    notes += [*side.launch.args, *(f"{name}={value}" for name, value in side.launch.env.items())]
    return escape(f"{side.image} ({', '.join(filter(None, notes))})")


def differences(summary: str, rows: Sequence[Sequence[str]]) -> str:
    """Folded away if there are many."""
    listed = table(tuple(map(escape, row)) for row in rows) if rows else "<p>Nothing differs.</p>"
    return f"<details{' open' * (len(rows) <= 8)}><summary>{summary}</summary>{listed}</details>"
