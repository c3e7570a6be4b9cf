"""Which channels of a ledger are at a release that another has moved on from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from kiln.deploy.pinning.carrying import without_client_flags
from kiln.formats.launch import Launch
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry


@dataclass(frozen=True)
class Behind:
    channel: str  # the one that is ahead
    releases: int  # by how many; 0 if it has rolled back from this release

    def describe(self) -> str:
        if not self.releases:
            return f"{self.channel}, which has rolled back from this release"
        return f"{self.channel}, by {self.releases} release{'s' * (self.releases > 1)}"


def _same(entry: Entry) -> object:
    """Equal for one release at two sites, each with its own port, certificate and names."""
    return tuple(_shared_args(part) if isinstance(part, tuple) else part for part in entry.release)


@cache  # a long ledger repeats a few command lines
def _shared_args(args: tuple[str, ...]) -> tuple[str, ...]:
    return without_client_flags(Launch(args=args)).args


def among(channels: Iterable[Channel]) -> dict[str, Behind]:
    """By the name of the channel that is behind. A rollback elsewhere matters more than any distance."""
    pinned = [channel for channel in channels if channel.current]
    if len(pinned) < 2:
        return {}
    standing = {channel.name: [_same(entry) for entry in channel.standing] for channel in pinned}
    had = {channel.name: {_same(entry) for entry in channel.releases} for channel in pinned}
    left: dict[object, list[Behind]] = {}
    for name, stack in standing.items():
        distances = dict.fromkeys(had[name], 0) | {each: len(stack) - n for n, each in enumerate(stack, 1)}
        for release in had[name] - {stack[-1]}:
            left.setdefault(release, []).append(Behind(name, distances[release]))
    found = {}
    for name, stack in standing.items():
        # A channel is not behind one that is at a release which it has itself rolled back from.
        withdrawn = had[name] - set(stack)
        ahead = [each for each in left.get(stack[-1], ()) if standing[each.channel][-1] not in withdrawn]
        if ahead:
            found[name] = max(ahead, key=lambda each: (not each.releases, each.releases))
    return found
