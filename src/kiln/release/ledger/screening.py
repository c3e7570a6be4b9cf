"""Keeps secrets out of the ledger, which users commit. Every new line passes through here."""

from dataclasses import replace
from typing import TypeVar

from kiln.formats import secrets
from kiln.formats.launch import Launch
from kiln.formats.schema import Json
from kiln.release.ledger import site
from kiln.release.ledger.channel import Channel
from kiln.release.ledger.entries import AnyEntry, DeployEntry, Entry, GateEntry, SiteEntry
from kiln.system.progress import note

Line = TypeVar("Line", bound=AnyEntry)


def screened(entry: Line, channel: Channel) -> Line:
    """Refuse a setting that holds a secret, and mask one in text that is only for people to read.

    A setting that the channel's history holds already may be written again, so that a rollback to it works.
    """
    if isinstance(entry, Entry) and all(entry.launch != earlier.launch for earlier in channel.releases):
        entry.launch.refuse_secrets()
        Launch(args=entry.profile).refuse_secrets()
    if isinstance(entry, GateEntry) and entry.launch:
        entry.launch.refuse_secrets()
    if settings := _settings(entry):
        stored = [item for earlier in channel.history for item in _settings(earlier).items()]
        site.refuse_secrets({key: value for key, value in settings.items() if (key, value) not in stored})
    masked: Json = {"by": secrets.mask(entry.by), "reason": secrets.mask_prose(entry.reason)}
    if any(getattr(entry, key) != text for key, text in masked.items()):
        note(f"what looks like a secret is left out of the ledger, whose reason reads: {masked['reason']}")
    if isinstance(entry, DeployEntry):
        masked["fault"] = secrets.mask_json(entry.fault)
    if isinstance(entry, Entry):
        masked["evidence"] = secrets.mask_json(entry.evidence)
    return replace(entry, **masked)


def _settings(entry: AnyEntry) -> Json:
    if isinstance(entry, DeployEntry):
        return entry.site
    return entry.settings if isinstance(entry, SiteEntry) else {}
