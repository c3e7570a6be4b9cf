"""`kiln status --live`: what runs, held against the ledger."""

from dataclasses import dataclass
from functools import partial

from kiln.deploy import identify, questions, render
from kiln.deploy.nodes import Node, node_for
from kiln.deploy.observed import Difference, Observed, fingerprint_differs
from kiln.deploy.render import spec
from kiln.errors import KilnError, UsageError
from kiln.formats.oci import short
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.site import Site


@dataclass(frozen=True)
class Live:
    container: str | None
    differences: list[Difference]
    weights: str | None  # how they were checked; None if they were not
    release: str | None  # the ledger's release that runs, if any

    @property
    def ok(self) -> bool:
        return not self.differences


def look(channel: Channel, site: Site, *, every_byte: bool = False) -> Live:
    entry = channel.pinned()
    service, listing = render.service(channel, entry, site), channel.listing(entry)
    if every_byte and not listing:
        raise UsageError(
            f"--every-byte needs a release that was pinned with --weights, and {channel.name}'s was not"
        )
    node = node_for(service)
    ours, strangers = node.serving(), node.strangers()
    found = [
        Difference(
            "container", f"only {service.name}", f"{seen.name} runs, which `kiln deploy` did not start"
        )
        for seen in strangers
    ]
    if not (ours and ours.running):
        found.append(
            Difference(
                "container",
                f"{service.name} running",
                f"{ours.name} {ours.state}" if ours else "there is none",
            )
        )
    seen = ours if ours and ours.running else next(iter(strangers), None)
    if seen is None:
        return Live(None, found, None, None)
    settings = node.differences(service, seen)
    found += settings + (_provenance(node, seen, is_explained=bool(settings)) if seen is ours else [])
    python = partial(node.python_in, seen.name)
    if fault := questions.server_fault(python, seen.args, "health", 0):
        found.append(Difference("health", "a server that answers", fault))
    checked = None
    if listing:
        try:
            # A change of one byte is in no sample, but it does move the file's time.
            faults = questions.weight_faults(
                python, listing, every_byte=every_byte, changed_since=seen.created
            )
        except KilnError as error:
            faults = [str(error)]
        found += [Difference("weights", f"the list {short(listing.digest)}", fault) for fault in faults]
        checked = (
            "every byte"
            if every_byte
            else "sizes, headers and samples, and all of any file written since the start"
        )
    running = identify.recognise(channel, node, seen) if settings else identify.Known(entry, service)
    return Live(seen.name, found, checked, str(running.entry.image) if running else None)


def _provenance(node: Node, seen: Observed, *, is_explained: bool) -> list[Difference]:
    service = node.service
    if spec.CHANNEL_LABEL not in seen.labels:
        return [Difference("container", "one that kiln describes", f"{seen.name} was started by hand")]
    if seen.name == f"{service.name}.next":
        return [Difference("container", service.name, f"{seen.name}, from a deploy that has not finished")]
    revision = seen.labels.get("kiln.model-revision")
    if revision != service.launch.revision:
        return [
            Difference("weights", f"revision {service.launch.revision}", f"started with revision {revision}")
        ]
    if spec.SETTINGS_LABEL in seen.labels and fingerprint_differs(service, seen) and not is_explained:
        return [
            Difference("settings", "newer ones", "started with other site settings, GPUs or list of weights")
        ]
    return []
