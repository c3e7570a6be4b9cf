"""`kiln status --live`: what runs, held against the ledger."""

from dataclasses import dataclass, field
from functools import partial

from kiln.deploy import identify, questions, render
from kiln.deploy.nodes import Node, node_for
from kiln.deploy.observed import Difference, Observed, fingerprint_differs
from kiln.deploy.render import spec
from kiln.errors import KilnError, UsageError
from kiln.formats.oci import short
from kiln.formats.schema import Json
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import StopEntry
from kiln.release.ledger.site import Site


@dataclass(frozen=True)
class Live:
    container: str | None
    differences: list[Difference]
    weights: str | None  # how they were checked; None if they were not
    release: str | None  # the ledger's release that runs, if any
    state: str  # running, stopped (on purpose), crashed, starting or absent
    restarts: int  # of all replicas, since each was deployed
    features: list[Json] = field(default_factory=list)
    histories: list[Json] = field(default_factory=list)  # the host cache and the store, on or off
    proxy: str | None = None  # its name, if the server is behind one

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
    servers = node.servers() or ([ours] if ours else [])
    up, restarts = [each for each in servers if each.running], sum(each.restarts for each in servers)
    down = [_how_it_ended(channel, each) for each in servers if not each.running]
    for _, words in down if servers else [("", "there is none")]:
        found.append(Difference("container", f"{service.name} running", words))
    if up and len(servers) != node.replicas:
        found.append(Difference("container", f"{node.replicas} replicas", f"{len(servers)} have started"))
    state = down[0][0] if down else "running" if up else "absent"
    seen = next(iter(up + strangers), None)
    if seen is None:
        return Live(None, found, None, None, state, restarts)
    settings = [each for server in up or [seen] for each in node.differences(service, server)]
    found += settings + (
        _provenance(node, seen, is_explained=bool(settings)) + node.faults(seen) if up else []
    )
    metrics = ""
    for server in up or [seen]:
        faults, own = _behaviour(node, server)
        found, metrics = found + faults, f"{metrics}{own}\n"
    features = questions.states(metrics, "kiln_feature_active", "feature", "rank", "reason")
    histories = questions.states(metrics, "kiln_history_tier_active", "tier", "reason")
    found += [_inactive(each) for each in features if not each["active"]]
    python, found, checked = partial(node.python_in, seen.name), list(dict.fromkeys(found)), None
    if listing:
        try:
            # A change of one byte is in no sample, but it does move the file's time.
            wrong = questions.weight_faults(
                python, listing, every_byte=every_byte, changed_since=seen.created
            )
        except KilnError as error:
            wrong = [str(error)]
        found += [Difference("weights", f"the list {short(listing.digest)}", fault) for fault in wrong]
        checked = (
            "every byte"
            if every_byte
            else "sizes, headers and samples, and all of any file written since the start"
        )
    running = identify.recognise(channel, node, seen) if settings else identify.Known(entry, service)
    release = str(running.entry.image) if running else None
    return Live(seen.name, found, checked, release, state, restarts, features, histories, node.proxy_of(seen))


def _how_it_ended(channel: Channel, seen: Observed) -> tuple[str, str]:
    """The state of a server that does not run, and a sentence on it."""
    if seen.is_halted:
        stops = [line for line in channel.history if isinstance(line, StopEntry)]
        who = [
            f" by {line.by} at {line.time}{f': {line.reason}' if line.reason else ''}" for line in stops[-1:]
        ]
        return "stopped", f"it was stopped on purpose{''.join(who)}"
    if seen.has_crashed:
        return "crashed", f"{seen.name} has crashed: it {seen.state}"
    if seen.state.startswith("exited"):
        return "stopped", f"{seen.name} was stopped, but not by `kiln stop`: it {seen.state}"
    return "starting", f"{seen.name} {seen.state}"


def _behaviour(node: Node, seen: Observed) -> tuple[list[Difference], str]:
    """What the server's own answers show, and the metrics that kiln's plugin adds."""
    python = partial(node.python_in, seen.name)
    try:
        if fault := questions.server_fault(python, seen.flags, "health", 0):
            return [Difference("health", "a server that answers", fault)], ""
        metrics = questions.own_metrics(python, seen.flags)
        must_ask = node.service.is_exposed and not node.service.site.no_api_key
        fault = questions.server_fault(python, seen.flags, "refusal", 10) if must_ask else None
    except KilnError as error:
        return [Difference("health", "a server that answers", str(error))], ""
    return [Difference("api key", "no --no-api-key", fault)] if fault else [], metrics


def _inactive(feature: Json) -> Difference:
    words = f"{feature['feature']} is inactive on rank {feature['rank']} ({feature['reason']})"
    return Difference("features", "a profile that asks for it", words)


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
