"""List all that has happened to a channel, oldest first. Reads only the ledger."""

import argparse

from kiln.cli import _options
from kiln.cli._show import demands, launch_rows, model, site_rows
from kiln.formats.oci import short
from kiln.release.ledger import ledger_file
from kiln.release.ledger.entries import (
    AnyEntry,
    DeployEntry,
    Entry,
    GateEntry,
    PolicyEntry,
    SiteEntry,
    StopEntry,
    WeightsEntry,
)
from kiln.system.text import columns, printable

GROUP = "release"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL")
    _options.add_ledger(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    channel = ledger_file.read(args.ledger).channel(args.channel)
    if args.json:
        _options.print_json(
            [entry.report() if isinstance(entry, Entry) else entry.to_json() for entry in channel.history]
        )
        return 0
    current = channel.current
    rows = [
        (f"{'*' if entry is current else ' '} {entry.time}", entry.action, _subject(entry))
        for entry in channel.history
    ]
    for entry, line in zip(channel.history, columns(rows, "", widths=(0, len("rollback"))), strict=True):
        print(line)
        print(printable(f"      {_details(entry)}by {entry.by}{f': {entry.reason}' if entry.reason else ''}"))
    return 0


def _subject(entry: AnyEntry) -> str:
    if isinstance(entry, PolicyEntry):
        return demands(entry.policy)
    if isinstance(entry, SiteEntry):
        return ", ".join(f"{flag} {value}" for flag, value in site_rows(entry.settings))
    if isinstance(entry, WeightsEntry):
        return f"{short(entry.listing.digest)}, {len(entry.listing.files)} files"
    if isinstance(entry, DeployEntry):
        fault = f": {entry.fault}" if entry.fault else ""
        return f"{short(entry.image.rpartition('@')[2])} {entry.outcome}{fault}"
    if isinstance(entry, StopEntry):
        return "the server was stopped on purpose"
    if isinstance(entry, GateEntry):
        outcome = "passed" if entry.passed else "failed"
        return f"{short(entry.candidate)} {outcome} against {short(entry.control or 'nothing')}"
    return str(entry.image)


def _details(entry: AnyEntry) -> str:
    if isinstance(entry, GateEntry) and entry.launch:
        named = {"arm": entry.arm, "left at": entry.stage, "weights": short(entry.weights or "")}
        rows = [*named.items(), ("model", model(entry.launch)), *launch_rows(entry.launch)]
        return "".join(f"{title} {words}, " for title, words in rows if words)
    if not isinstance(entry, Entry):
        return ""
    built = f"{entry.arm}, Marlin {short(entry.marlin or '')}" if entry.record else "no record"
    weights = f"weights {short(entry.weights)}, " if entry.weights else ""
    unchecked = f"not checked: {' '.join(entry.unchecked)}, " if entry.unchecked else ""
    given = "".join(f"{title} {words}, " for title, words in launch_rows(entry.launch))
    gated = "gated" if entry.evidence else "ungated"
    return f"{built}, model {model(entry.launch)}, {weights}{gated}, {unchecked}{given}"
