"""`kiln status --at`: what was pinned, and what ran, at an earlier time."""

from collections.abc import Sequence

from kiln.cli import _options
from kiln.cli._show import pinned_json, release_rows
from kiln.formats.schema import Json
from kiln.release.ledger import past
from kiln.release.ledger.channel import Channel
from kiln.system import times
from kiln.system.text import table


def show(channels: Sequence[Channel], at: str, *, as_json: bool, as_list: bool) -> None:
    time = times.utc(times.parse(at, "--at", ahead=False))
    earlier = [past.until(channel, time) for channel in channels]
    if as_json:
        reports = [_report(channel, time) for channel in earlier]
        _options.print_json(reports if as_list else reports[0])
        return
    for channel in earlier:
        pinned, ran = channel.current, past.ran(channel)
        print(f"{channel.name}, at {time}")
        table(release_rows(pinned) if pinned else [("image", "nothing was pinned")])
        if ran is None:
            print("the ledger records no successful deploy before then")
        elif ran.release is None:
            print(f"nothing ran: the server was stopped at {ran.since}")
        elif pinned and ran.release.release == pinned.release:
            print(f"that release ran, since {ran.since}")
        else:
            print(f"ANOTHER release ran, since {ran.since}")
            table(release_rows(ran.release))
        table([("but", ran and ran.doubt)])


def _report(channel: Channel, time: str) -> Json:
    ran = past.ran(channel)
    return {
        **pinned_json(channel),
        "at": time,
        "ran": ran.release.report() if ran and ran.release else None,
        "since": ran and ran.since,
        "doubt": ran and ran.doubt,
    }
