"""Show what each channel is pinned to, where a rollback would go, and which are behind.

Reads only the ledger, unless --live asks the runtime whether that is what runs.
"""

from __future__ import annotations

import argparse
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from kiln.cli import _options, _past, _site
from kiln.cli._show import demands, launch_rows, model, pinned_json, release_rows, site_rows
from kiln.deploy.pinning import behind
from kiln.errors import UsageError
from kiln.formats.oci import short
from kiln.release.ledger import ledger_file
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry, Policy
from kiln.system.progress import say
from kiln.system.text import table

if TYPE_CHECKING:
    from kiln.deploy import live

GROUP = "release"
_COMPARED = ("container", "health", "digest", "flags", "environment", "weights")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("channel", nargs="?", metavar="CHANNEL", help="default: all")
    parser.add_argument(
        "--live", action="store_true", help="compare what runs with the pin; exit 1 if they differ"
    )
    parser.add_argument("--every-byte", action="store_true", help="with --live, hash all of the weights")
    parser.add_argument("--at", metavar="TIME", help="what was pinned, and what ran, then")
    _site.add(parser)
    _options.add_ledger(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if not args.live:
        _site.refuse_unused(args, "--live", "every_byte")
    else:
        from kiln.deploy import live  # it takes longer to load than a plain status takes to run
    flags, book = _site.given(args), ledger_file.read(args.ledger)
    channels = [
        book.channel(name) for name in (sorted(book.channels) if args.channel is None else [args.channel])
    ]
    if not channels:
        say(f"nothing is pinned in {args.ledger}; --ledger or KILN_LEDGER names another ledger")
    if args.at is not None:
        if args.live:
            raise UsageError("--live asks what runs now, so it takes no --at")
        _past.show(channels, args.at, as_json=args.json, as_list=args.channel is None)
        return 0
    lagging = behind.among(book.channels.values())
    looks = {
        channel.name: live.look(channel, channel.site.with_flags(flags), every_byte=args.every_byte)
        for channel in channels
        if args.live and (channel.current or args.channel)
    }
    if args.json:
        reports = [
            _report(channel, looks.get(channel.name), lagging.get(channel.name)) for channel in channels
        ]
        _options.print_json(reports if args.channel is None else reports[0])
    else:
        for channel in channels:
            _show(channel, looks.get(channel.name), lagging.get(channel.name))
    return int(args.live and not (looks and all(look.ok for look in looks.values())))


def _show(channel: Channel, look: live.Live | None, lag: behind.Behind | None) -> None:
    before = channel.back(1)
    settings = " ".join(
        f"{flag}={shlex.quote(str(value))}" for flag, value in site_rows(channel.site.to_json())
    )
    print(channel.name)
    table(
        [
            *(release_rows(channel.current) if channel.current else [("image", "nothing is pinned")]),
            ("BEHIND", lag and lag.describe()),
            ("demands", demands(channel.policy) if channel.policy != Policy() else None),
            ("site", settings or None),
            ("rollback to", before.image if before else "nothing"),
            *(_restored(channel.pinned(), before) if before else ()),
        ]
    )
    if look:
        heading = {"stopped": "the server is STOPPED", "crashed": "the server has CRASHED"}.get(look.state)
        print("what runs is the pinned release" if look.ok else heading or "what runs DIFFERS from the pin")
        table(_live_rows(look))


def _restored(current: Entry, before: Entry) -> list[tuple[str, str]]:
    """What a rollback would change besides the image, which may be the same one."""

    def settings(entry: Entry) -> dict[str, str]:
        given = {"args": "none", "env": "none", **dict(launch_rows(entry.launch))}
        return {"model": model(entry.launch), "weights": short(entry.weights or "none"), **given}

    now = settings(current)
    return [("", f"with {title} {value}") for title, value in settings(before).items() if value != now[title]]


def _live_rows(look: live.Live) -> list[tuple[str, str]]:
    rows = [("DIFFERS", str(found)) for found in look.differences]
    if look.container:
        same = {
            "container": look.container,
            "health": "it answers",
            "weights": f"as pinned ({look.weights})"
            if look.weights
            else "not checked; see `kiln pin --weights`",
        }
        differing = {found.what for found in look.differences}
        rows += [(what, same.get(what, "as pinned")) for what in _COMPARED if what not in differing]
        if "proxy" not in differing:
            rows.append(("proxy", look.proxy or "none, so requests fail while no server is up"))
        if look.features and "features" not in differing:
            rows.append(("features", f"all {len({each['feature'] for each in look.features})} are active"))
        rows += dict.fromkeys(  # replicas mostly say the same
            (each["tier"], "in use" if each["active"] else f"off: {each['reason']}")
            for each in look.histories
        )
    return rows + ([] if look.state == "absent" else [("restarts", str(look.restarts))])


def _report(channel: Channel, look: live.Live | None, lag: behind.Behind | None) -> dict[str, object]:
    before = channel.back(1)
    return {
        **pinned_json(channel),
        "rollback_to": str(before.image) if before else None,
        "policy": asdict(channel.policy),
        "behind": lag and asdict(lag),
        "site": channel.site.to_json(),
        "warnings": channel.warnings,
        **({"live": {"ok": look.ok, **asdict(look)}} if look else {}),
    }
