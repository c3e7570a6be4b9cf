"""What a channel's lines add up to, and the signs that a merge has put them in the wrong order."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from kiln.errors import KilnError
from kiln.release.ledger.entries import (
    DEPLOYED,
    FAILED,
    INTERRUPTED,
    AnyEntry,
    DeployEntry,
    Entry,
    GateEntry,
    Policy,
    PolicyEntry,
    SiteEntry,
    WeightsEntry,
)
from kiln.release.ledger.site import Site
from kiln.release.weights.listing import Listing

TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")


def _rank(entry: AnyEntry) -> tuple[str, ...]:
    """Orders lines by their times, and a line after all that its author saw, whatever the clocks said."""
    return (*entry.after, entry.time)


@dataclass
class Channel:
    name: str
    history: list[AnyEntry] = field(default_factory=list)
    policy: Policy = field(default_factory=Policy)
    site: Site = field(default_factory=Site)
    weights: dict[str, Listing] = field(default_factory=dict)
    # The releases that have not been rolled back from, each once, oldest first.
    _standing: dict[object, Entry] = field(default_factory=dict)
    _newest: Entry | None = None  # by the clock, where `current` goes by the order of the lines
    _set_at: dict[str, tuple[str, ...]] = field(default_factory=dict)
    _doubtful_policy: PolicyEntry | None = None
    _failed: set[object] = field(default_factory=set)  # the releases whose last deploy did not come up

    def apply(self, entry: AnyEntry) -> None:
        self.history.append(entry)
        if isinstance(entry, Entry):
            self._move(entry)
        elif isinstance(entry, PolicyEntry):
            self._demand(entry)
        elif isinstance(entry, SiteEntry):
            self.site = replace(self.site, **self._newer(entry.settings, entry))
        elif isinstance(entry, WeightsEntry):
            self.weights[entry.listing.digest] = entry.listing
        elif isinstance(entry, DeployEntry) and self.current and entry.image == str(self.current.image):
            if entry.outcome == FAILED:
                self._failed.add(self.current.release)
            elif entry.outcome == DEPLOYED:
                self._failed.discard(self.current.release)

    def _move(self, entry: Entry) -> None:
        release = entry.release
        if entry.action == "rollback":
            while release in self._standing:
                self._standing.popitem()
        elif entry.weights and self.current and self.current.release == (*release[:-1], None):
            self._standing.popitem()  # naming the weights of what runs does not make a second release
        self._standing.pop(release, None)
        self._standing[release] = entry
        newest = self._newest or entry
        if _rank(newest) <= _rank(entry) or not all(map(TIME.fullmatch, (newest.time, entry.time))):
            self._newest = entry

    def _demand(self, entry: PolicyEntry) -> None:
        before, after = self.policy, entry.policy
        if entry.changes is not None:
            changed = {name: getattr(after, name) for name in entry.changes}
            self.policy = replace(before, **self._newer(changed, entry))
            if "signer" in changed:
                self._doubtful_policy = None
            return
        both = before.signer != after.signer and before.gates != after.gates
        self._doubtful_policy = entry if both and before.signer and not after.signer else None
        self.policy = after

    def _newer(self, settings: dict[str, Any], entry: AnyEntry) -> dict[str, Any]:
        """Of two branches that changed one setting, the later wins, whichever git put last."""
        if not TIME.fullmatch(entry.time):  # it was edited by hand, so only its place says when it was
            return settings
        kept = {key: value for key, value in settings.items() if _rank(entry) >= self._set_at.get(key, ())}
        self._set_at.update(dict.fromkeys(kept, _rank(entry)))
        return kept

    def later_than(self, time: str) -> tuple[str, ...]:
        """The shortest `after` that ranks a new line of this time behind every line here."""
        last = max((_rank(entry) for entry in self.history if TIME.fullmatch(entry.time)), default=())
        return next(last[:count] for count in range(len(last) + 1) if (*last[:count], time) >= last)

    @property
    def dispute(self) -> str | None:
        """Why the pinned release may not be the one that was meant, and how to settle that."""
        last, newest = self.current, self._newest
        if last is None or newest is None or last.release == newest.release:
            return None
        same_image = last.image.digest == newest.image.digest
        newer, older = (
            f"`kiln rollback {self.name} --to {entry.time if same_image else entry.image.digest[7:19]}`"
            for entry in (newest, last)
        )
        return (
            f"{self.name}'s {last.action} of {last.time} stands after a newer {newest.action} of "
            f"{newest.time}, as when branches are merged. "
            f"{newer} takes the newer, and {older} keeps the older"
        )

    @property
    def warnings(self) -> list[str]:
        found = [self.dispute] if self.dispute else []
        if line := self._doubtful_policy:
            found.append(
                f"{self.name}'s policy of {line.time} changes the gates and also drops the signer, as when "
                f"branches are merged. Settle it with `kiln policy {self.name} --signer KEY` or `--no-signer`"
            )
        return found

    @property
    def policy_in_doubt(self) -> bool:
        return self._doubtful_policy is not None

    def back(self, steps: int) -> Entry | None:
        """The release that so many rollbacks would reach. They pass over one that did not come up."""
        standing = [
            each for each in self.standing if each is self.current or each.release not in self._failed
        ]
        return standing[-1 - steps] if steps < len(standing) else None

    @property
    def current(self) -> Entry | None:
        return next(reversed(self._standing.values()), None)

    @property
    def standing(self) -> list[Entry]:
        return list(self._standing.values())

    @property
    def releases(self) -> list[Entry]:
        return [entry for entry in self.history if isinstance(entry, Entry)]

    @property
    def gate_runs(self) -> list[GateEntry]:
        return [entry for entry in self.history if isinstance(entry, GateEntry)]

    @property
    def deployments(self) -> list[tuple[Entry, DeployEntry]]:
        """Each deploy that succeeded, with its release, oldest first."""
        latest: dict[str, Entry] = {}
        found = []
        for entry in self.history:
            if isinstance(entry, Entry):
                latest[str(entry.image)] = entry
            elif isinstance(entry, DeployEntry) and entry.outcome == DEPLOYED and entry.image in latest:
                found.append((latest[entry.image], entry))
        return found

    @property
    def is_deployed(self) -> bool:
        """Whether a deploy has succeeded since the pin last moved."""
        return any(entry is self.current for entry, _ in self.deployments[-1:])

    @property
    def is_rolling_back(self) -> bool:
        """Whether a `rollback --deploy` was killed or interrupted before it came to an outcome."""
        for entry in reversed(self.history):
            if isinstance(entry, Entry):
                return entry.deploy
            if isinstance(entry, DeployEntry) and entry.outcome != INTERRUPTED:
                return False
        return False

    def pinned(self, steps: int = 0) -> Entry:
        if self.current is None:
            raise KilnError(f"nothing is pinned to {self.name}; run `kiln pin {self.name} REPO@sha256:...`")
        if (entry := self.back(steps)) is None:
            raise KilnError(f"{self.name} has no release {steps} back; see `kiln history {self.name}`")
        return entry

    def listing(self, entry: Entry) -> Listing | None:
        if entry.weights and entry.weights not in self.weights:
            raise KilnError(f"{self.name} has no `weights` line for {entry.weights}; restore it from git")
        return self.weights[entry.weights] if entry.weights else None
