"""A channel as it stood at an earlier time."""

from dataclasses import dataclass

from kiln.release.ledger.channel import TIME, Channel
from kiln.release.ledger.entries import DEPLOYED, DeployEntry, Entry, StopEntry


@dataclass(frozen=True)
class Ran:
    release: Entry | None  # None if the server had been stopped
    since: str
    doubt: str | None  # a later deploy that did not succeed


def until(channel: Channel, time: str) -> Channel:
    """Its lines up to this time. One whose time was edited, or whose clock was ahead, goes by its place."""
    ahead = {each for line in channel.history for each in line.after}
    then = Channel(channel.name)
    reached = [line.time <= time if TIME.fullmatch(line.time) else None for line in channel.history]
    last = max((number for number, is_reached in enumerate(reached) if is_reached), default=-1)
    for number, line in enumerate(channel.history[: last + 1]):
        if reached[number] is not False or line.time in ahead:
            then.apply(line)
    return then


def ran(channel: Channel) -> Ran | None:
    """What the channel's deploys and stops left running. None if it records neither."""
    doubt = None
    for line in reversed(channel.history):
        if isinstance(line, StopEntry):
            return Ran(None, line.time, doubt)
        if isinstance(line, DeployEntry) and line.outcome == DEPLOYED and channel.deployments:
            return Ran(channel.deployments[-1][0], line.time, doubt)
        if isinstance(line, DeployEntry):
            doubt = doubt or f"a deploy of {line.image} at {line.time} ended as {line.outcome}"
    return None
