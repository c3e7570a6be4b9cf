"""`kiln deploy`: from whatever runs to the pinned release answering requests, or else back again."""

import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from kiln.deploy import detached, identify, keys, lock, outcomes, questions, render
from kiln.deploy.nodes import Node, node_for
from kiln.deploy.observed import Observed, fingerprint_differs
from kiln.deploy.outcomes import Outcome
from kiln.deploy.render import spec
from kiln.deploy.switch import Switch
from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError, UsageError
from kiln.formats.schema import Json
from kiln.release.ledger import ledger_file, site
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import Entry, author
from kiln.release.oci import site_bundles
from kiln.release.weights.listing import summary
from kiln.system.progress import note


@dataclass(frozen=True)
class Options:
    flags: Json = field(default_factory=dict)  # site settings for this run only
    offline: bool = False
    bundle: Path | None = None
    every_byte: bool = False
    replace: str | None = None
    restart: bool = False
    reason: str = ""
    by: str | None = None
    is_rollback: bool = False
    names_release: bool = False  # the user said which release to return to, so no ledger is too old for it


class Rollout:
    def __init__(self, path: Path, name: str, options: Options) -> None:
        site.refuse_secrets(options.flags)  # they go into the ledger with the outcome
        self._path, self._name, self._options = path, name, options
        self._checked: set[str] = set()
        self._site: tuple[site.Site, site.Site] | None = None

    def _node(self, channel: Channel, entry: Entry) -> Node:
        if self._site is None or self._site[0] != channel.site:  # or its remarks would be repeated
            self._site = channel.site, channel.site.with_flags(self._options.flags)
        return node_for(render.service(channel, entry, self._site[1]))

    def check(self, channel: Channel, entry: Entry) -> None:
        """Get the image, and refuse now what would fail later. No server is touched."""
        node = self._node(channel, entry)
        if node.service.fingerprint not in self._checked:
            self._require_fresh(channel, node.lock_store().read()[1], node.serving())
            self._check(channel, entry, node)

    def _require_fresh(self, channel: Channel, state: lock.State, old: Observed | None) -> None:
        """A copy of the ledger that lacks a move could bring back a release that has been withdrawn."""
        options, started = self._options, old.labels.get("kiln.pinned-at") if old else None
        unknown = [state.pin.partition(" ")[0]] if state.pin not in ("", *_identities(channel)) else []
        unknown += [started] if started and all(started != entry.time for entry in channel.releases) else []
        if unknown and not (options.replace or options.names_release):
            name = render.service(channel).name
            raise KilnError(
                f"{self._path} is out of date: {channel.name} was deployed from a ledger with a move at "
                f"{unknown[0]}, which this one lacks. Pull or merge that ledger, or add --replace {name} "
                "to go by this one. No server was touched"
            )

    def _check(self, channel: Channel, entry: Entry, node: Node) -> None:
        options, service = self._options, node.service
        node.require_room(options.replace)
        render.rendered(service)  # which refuses settings that do not fit this release
        if service.fingerprint in self._checked:
            return
        listing = channel.listing(entry)
        if options.every_byte and not listing:
            raise UsageError("--every-byte needs a release that was pinned with --weights")
        _require_same_place(channel, node, options.replace)
        stored = entry.bundle or {}
        bundle = options.bundle or (Path(stored["file"]) if stored else None)
        if stored and not options.bundle:
            with suppress(KilnError):  # the node may need neither copy
                bundle = site_bundles.find(stored["file"], entry.image.digest, self._path)
        node.fetch(offline=options.offline, bundle=bundle, config=stored.get("config"))
        note(
            f"checking the weights in {service.model_volume}"
            if listing
            else "no weights are pinned, so kiln checks only that some are there"
        )
        if faults := questions.weight_faults(node.python_beside, listing, every_byte=options.every_byte):
            what = "are not those pinned" if listing else "cannot be served"
            mend = "; to serve them all the same, pin again with --weights or --no-weights" if listing else ""
            raise KilnError(
                f"the weights in {service.model_volume} {what}: {summary(faults)}. "
                f"No server was touched{mend}"
            )
        self._checked.add(service.fingerprint)

    def run(self) -> Outcome:
        channel = _undisputed(ledger_file.read(self._path).channel(self._name))
        entry, options = channel.pinned(), self._options
        self.check(channel, entry)  # before the lock, so that nobody waits for a pull

        def overtakes(state: lock.State) -> bool:
            """A rollback waits for nobody but its like, and no deploy waits for one of an earlier pin."""
            return state.target != entry.identity and (
                options.is_rollback or state.target in _identities(channel)
            )

        store = self._node(channel, entry).lock_store()
        command = "rollback" if options.is_rollback else "deploy"
        try:
            with lock.held(store, command, target=entry.identity, overtakes=overtakes) as held:
                try:
                    return self._attempt(held)
                except detached.WorkerLost:
                    note("the process that switches servers was killed; carrying on")
                    return self._attempt(held)
        except lock.Overtaken as reason:
            raise KilnError(f"the {command} stopped, as {reason}") from None

    def _attempt(self, held: lock.Lock) -> Outcome:
        channel, options = _undisputed(ledger_file.read(self._path).get(self._name)), self._options
        entry, state = channel.pinned(), held.require()
        node = self._node(channel, entry)
        node.guard(held)
        self._check(channel, entry, node)
        node.fetch_proxy(offline=options.offline, is_urgent=options.is_rollback)
        if unstored := [key for key, value in options.flags.items() if value != getattr(channel.site, key)]:
            note(f"{', '.join(map(site.flag, unstored))}: for this run only; `kiln site` stores settings")
        stranger = _stranger(node, options.replace)
        old = node.serving()
        self._require_fresh(channel, state, old)
        goes_back = options.is_rollback or (entry.action == "rollback" and not channel.is_deployed)
        key = keys.decide(node, stranger or old, is_rollback=goes_back, is_urgent=options.is_rollback)
        if options.replace:
            node.take_over(options.replace)
            old = node.serving()
        service = node.service
        is_new = bool(old and not fingerprint_differs(service, old) and not node.differences(service, old))
        previous = identify.recognise(channel, node, old, roughly=True) if old else None
        recorded = any(
            render.service(channel, done, site.Site(**line.site)).fingerprint == service.fingerprint
            for done, line in channel.deployments[-1:]
        )
        on_trial = bool(old and node.is_on_trial(old, recorded=recorded))
        if old is None or (is_new and on_trial):
            previous = identify.last_good(channel, service, or_pinned=old is not None)
        elif previous is None and old.running and not node.keeps_the_old and not options.replace:
            raise KilnError(
                f"{old.name} is no release in the ledger, so kiln could not bring it back. Pin it first, or "
                f"add --replace {service.name} to go on without a way back"
            )
        if old and not entry.weights and old.model_volume == service.model_volume:
            _doubt_the_revision(old, service)
        scribe = outcomes.Scribe(self._path, entry, service, options.by or author(), options.reason)
        switch = Switch(node, held, channel, previous, scribe, key.must_ask)
        stays = bool(old and old.running and is_new and old.id != state.stopping and not options.restart)
        if stays and old and node.lacks_proxy(old) and not options.is_rollback:
            note(
                f"{old.name} has the channel's address itself, and moving it behind the proxy takes a restart"
            )
            stays = False
        if stays and key.changed:
            note(f"{', '.join(key.changed)} has changed, which takes a restart")
        elif stays and old and not on_trial:
            return switch.confirm(old)
        if begin := bool(key.changed or not stays):
            try:
                node.stage(old)
            except (KilnError, ServerFailure) as failure:
                raise KilnError(f"{failure}\nNo server was touched") from None
        # A server on trial has only kiln's own request, which may hang.
        drain = not (options.is_rollback and on_trial)
        run = partial(switch.run, old, begin=begin, is_urgent=options.is_rollback, drain=drain)
        return Outcome(**detached.run(lambda interrupted: asdict(run(interrupted))))


def _undisputed(channel: Channel) -> Channel:
    if channel.dispute:
        raise KilnError(f"kiln will not guess which release to deploy: {channel.dispute}")
    return channel


def _identities(channel: Channel) -> list[str]:
    return [entry.identity for entry in channel.releases]


def _stranger(node: Node, name: str | None) -> Observed | None:
    return next((seen for seen in node.strangers() if seen.name == name), None) if name else None


def _doubt_the_revision(old: Observed, service: render.Service) -> None:
    before = old.labels.get("kiln.model-revision")
    if before not in (None, service.launch.revision):
        note(
            f"warning: {service.model_volume} held revision {before}, and kiln cannot tell whether it "
            f"now holds {service.launch.revision}. Pin with --weights, or put {{revision}} in --model-volume"
        )


def _require_same_place(channel: Channel, node: Node, replace: str | None) -> None:
    """A default must not move a server that was started with other settings."""
    old = _stranger(node, replace) or node.serving()
    if old is None:
        return
    service, chosen = node.service, node.service.site.to_json()
    host, port = old.address or next(iter(old.published), ("", None))
    same_port = port in (service.port, old.port)  # a port that follows the pinned one is a default too
    found = {
        "bind": host if host not in ("", service.bind) and not service.site.on_host_network else None,
        "port": None if same_port else port,
        "model_volume": None if f"{old.model_volume}/".startswith(f"{spec.MODELS}/") else old.model_volume,
        "cache_volume": None
        if (old.cache_volume or "").startswith(f"{service.name}-cache")
        else old.cache_volume,
    }
    if lost := [
        word
        for key, value in found.items()
        if value and key not in chosen
        for word in (site.flag(key), str(value))
    ]:
        runtime = ["--format", service.site.runtime]
        raise KilnError(
            f"{old.name} has settings that the ledger lacks, and a deploy would lose them. "
            "To change them, store the new values. "
            f"To keep them: {shlex.join(['kiln', 'site', channel.name, *runtime, *lost])}"
        )
