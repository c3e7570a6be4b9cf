"""Which of the ledger's releases a server is, and so how to make it again."""

from collections.abc import Iterator
from dataclasses import dataclass

from kiln.deploy import render
from kiln.deploy.nodes import Node
from kiln.deploy.observed import Observed, fingerprint_differs
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry
from kiln.release.ledger.site import Site

# Each one that has the right arguments costs a question to the runtime.
_MOST_RELEASES = 200


@dataclass(frozen=True)
class Known:
    entry: Entry
    service: render.Service


def _candidates(channel: Channel, site: Site) -> Iterator[Known]:
    """Those that were deployed, with the settings of their day, and then every release with today's."""
    deployed = [(entry, Site(**line.site)) for entry, line in channel.deployments[::-1][:_MOST_RELEASES]]
    pinned = [(entry, site) for entry in channel.releases[::-1][:_MOST_RELEASES]]
    for entry, settings in deployed + pinned:
        if settings.runtime == site.runtime:
            yield Known(entry, render.service(channel, entry, settings))


def recognise(channel: Channel, node: Node, seen: Observed, *, roughly: bool = False) -> Known | None:
    """`roughly` settles for a release of the same image, if somebody has changed its flags by hand."""
    revision, every = seen.labels.get("kiln.model-revision"), list(_candidates(channel, node.service.site))
    alike = [
        known
        for known in every
        if known.service.arguments == list(seen.args) and revision in (None, known.entry.launch.revision)
    ]
    for known in sorted(alike, key=lambda known: fingerprint_differs(known.service, seen)):
        if not {"digest", "environment"} & {found.what for found in node.differences(known.service, seen)}:
            return known
    return next((known for known in every if roughly and known.entry.image.digest[7:] in seen.image), None)


def last_good(channel: Channel, service: render.Service, *, or_pinned: bool) -> Known | None:
    """The way back when the old server is gone: the last that was deployed, or else pinned."""
    deployed = {id(entry) for entry, _ in channel.deployments}
    for known in _candidates(channel, service.site):
        if (or_pinned or id(known.entry) in deployed) and known.service.fingerprint != service.fingerprint:
            return known
    return None
