"""Returning a channel to an earlier release. If it moves while the registry is asked, nothing is written."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kiln.errors import KilnError, UsageError
from kiln.release.ledger import ledger_file, profile
from kiln.release.ledger.admission import admit, keep_pinned, require_same_signer
from kiln.release.ledger.channel import TIME, Channel
from kiln.release.ledger.entries import Entry, author, now
from kiln.release.oci.image import Image
from kiln.release.signing.keys import fingerprint
from kiln.system.progress import note


def rollback(
    path: Path,
    name: str,
    *,
    to: str | None = None,
    reason: str = "",
    by: str | None = None,
    plain_http: bool = False,
    offline: bool = False,
    leaving: str | None = None,
    asked_at: float | None = None,
    prepare: Callable[[Channel, Entry], None] | None = None,
) -> Entry:
    """Return a channel to the release before, or to the one that `to` names by its digest or its time.

    `leaving` is the release that the caller means to leave, and `asked_at` when they decided to. With
    `prepare`, which may refuse the release, the rollback is unfinished until it has been deployed.
    """
    by, seen = by or author(), ledger_file.read(path).channel(name)
    current = seen.pinned()
    if leaving and _has_left(seen, leaving):
        note(f"{name} has left {leaving} already, so the ledger is unchanged.")
        return current
    if to is None and prepare and seen.is_rolling_back:
        note(f"finishing the rollback of {current.time}, which was not deployed. To go further, give --to")
        return current
    if to is None and _rolled_back_since(path, current, asked_at):
        return _joined(current)
    target = seen.back(1) if to is None else _destination(seen, to)
    if target is None:
        raise KilnError(
            f"{name} has no earlier release to return to, but for any that failed to come up; "
            f"`kiln history {name}` lists those that --to can name"
        )
    if target is current and not seen.dispute:
        note(f"{name} is at this release already, so the ledger is unchanged.")
        return current
    entry = _unseen(seen, target) if offline or target.bundle else _seen_again(seen, target, plain_http)
    if prepare:
        prepare(seen, entry)
    with ledger_file.updating(path) as book:
        channel = book.get(name)
        require_same_signer(seen, channel)
        if (moved := channel.pinned()) != current:
            if moved.release == target.release:
                return _joined(moved)
            raise KilnError(
                f"{moved.by} moved {name} to {moved.image} while this rollback was being checked, so it is "
                f"not made; see `kiln status {name}`, and roll back again if you still mean to"
            )
        if to is None and current.action == "rollback":
            note(f"{current.by} rolled {name} back at {current.time}. This goes one release further.")
        return book.add(entry.as_rollback(now(), by, reason, deploy=bool(prepare)))


def _rolled_back_since(path: Path, current: Entry, moment: float | None) -> bool:
    if moment is None or current.action != "rollback":
        return False
    second = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
    return current.time >= second and moment < path.stat().st_mtime <= time.time()


def _joined(theirs: Entry) -> Entry:
    note(f"{theirs.by} has just rolled {theirs.channel} back, so this command goes no further.")
    return theirs


def _seen_again(channel: Channel, target: Entry, plain_http: bool) -> Entry:
    try:
        image = Image.in_registry(target.image, plain_http)
        signer = admit(channel, image)
    except KilnError as error:
        raise KilnError(
            f"cannot roll back, so {channel.name} is unchanged: {error}. Mend that, name another release "
            "with --to, or add --offline to trust the ledger and the node's own copy"
        ) from error
    try:
        keep_pinned(image)
    except KilnError as error:
        # It was tagged when it was pinned. A registry gone read-only must not stop the way back.
        note(f"warning: {error}")
    gpus, flags = profile.gpus(image.record, target.launch), profile.runtime_flags(image.record)
    return replace(target, signer=signer, unchecked=(), gpus=gpus, profile=flags)


def _unseen(channel: Channel, target: Entry) -> Entry:
    """The release as the ledger remembers it. Being offline is no way around a demand for a signer."""
    signer = fingerprint(channel.policy.signer) if channel.policy.signer else None
    checked = {entry.signer for entry in channel.releases if entry.image.digest == target.image.digest}
    if signer and signer not in checked:
        raise KilnError(
            f"cannot roll back, so {channel.name} is unchanged: it demands key {signer}, and the ledger has "
            f"never seen that key's signature on {target.image}. Name another release with --to, or lift "
            f"the demand with `kiln policy {channel.name} --no-signer`"
        )
    entry = replace(target, signer=signer)
    return replace(entry, unchecked=entry.registry_checks)


def _has_left(channel: Channel, text: str) -> bool:
    """A rollback that changes only the settings keeps the digest, and must not be made twice either."""
    current, named = channel.pinned(), _named(channel, text, "--from")
    if current.release not in {entry.release for entry in named}:
        return True
    left = [entry for entry in channel.releases[-2:-1] if entry.release != current.release]
    return current.action == "rollback" and any(entry in named for entry in left)


def _destination(channel: Channel, text: str) -> Entry:
    named = _named(channel, text, "--to")
    if (count := len({entry.release for entry in named})) > 1:
        note(
            f"{text} names {count} releases, and this takes the last, of {named[-1].time}. "
            f"--to also takes a line's time from `kiln history {channel.name}`"
        )
    return named[-1]


def _named(channel: Channel, text: str, flag: str) -> list[Entry]:
    """The lines of this time or this digest, oldest first."""
    if TIME.fullmatch(text):
        if found := [entry for entry in channel.releases if entry.time == text]:
            return found
        raise KilnError(f"{channel.name} did not move at {text}; see `kiln history {channel.name}`")
    repository, _, digest = text.rpartition("@")
    start = digest.removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{7,64}", start):
        raise UsageError(
            f"{flag} takes a digest, its first 7 hex digits, or a time in `kiln history`, not {text!r}"
        )
    found = [
        entry
        for entry in channel.releases
        if entry.image.digest.startswith(f"sha256:{start}") and repository in ("", entry.image.repository)
    ]
    digests = sorted({entry.image.digest for entry in found})
    if not found:
        raise KilnError(
            f"{channel.name} was never at {text}; see `kiln history {channel.name}`, or use `kiln pin`"
        )
    if len(digests) > 1:
        raise KilnError(f"{text} is the start of more than one release: {', '.join(digests)}")
    return found
