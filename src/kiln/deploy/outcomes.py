"""How a deploy ended, for the operator and for the ledger."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from kiln.deploy.identify import Known
from kiln.deploy.observed import Observed
from kiln.deploy.render import Service
from kiln.errors import KilnError
from kiln.release.ledger import ledger_file
from kiln.release.ledger.entries import DEPLOYED, FAILED, DeployEntry, Entry, now
from kiln.system.progress import note


@dataclass(frozen=True)
class Outcome:
    channel: str
    image: str
    outcome: str
    fault: str | None
    changed: bool  # whether a server was stopped or started
    serving: str | None  # the ledger's release that is known to answer now
    seconds: float
    summary: str

    @property
    def ok(self) -> bool:
        return self.outcome == DEPLOYED


@dataclass(frozen=True)
class Scribe:
    path: Path
    entry: Entry
    service: Service
    by: str
    reason: str
    began: float = field(default_factory=time.monotonic)

    def pinned(self) -> Entry:
        return ledger_file.read(self.path).get(self.entry.channel).pinned()

    def pin_has_moved(self) -> bool:
        # A ledger that is being merged or checked out says nothing.
        with suppress(KilnError, OSError):
            return self.pinned().release != self.entry.release
        return False

    def deployed(self, seen: Observed, *, changed: bool) -> Outcome:
        self._write(DEPLOYED, None, None, if_new=not changed)
        host, port = seen.address or ("", self.service.port)
        place = f"at {f'[{host}]' if ':' in host else host}:{port}" if host else f"on port {port}"
        summary = f"{self.entry.channel} answers {place}, from {self.entry.image}"
        return self._outcome(DEPLOYED, None, changed, str(self.entry.image), summary)

    def returned(self, outcome: str, fault: str, back: Known | None, state: str) -> Outcome:
        if self._write(outcome, fault, back):
            state += f", and {self.entry.channel} is pinned to it"
        summary = f"{self.entry.image} was not deployed: {fault}. Now {state}"
        return self._outcome(outcome, fault, True, str(back.entry.image) if back else None, summary)

    def lost(self, outcome: str, fault: str, why: str) -> Outcome:
        self._write(outcome, f"{fault}; {why}", None)
        summary = (
            f"{self.entry.image} was not deployed: {fault}. NOTHING IS SERVING {self.entry.channel}: {why}"
        )
        return self._outcome(outcome, fault, True, None, summary)

    def _outcome(
        self, outcome: str, fault: str | None, changed: bool, serving: str | None, summary: str
    ) -> Outcome:
        seconds = round(time.monotonic() - self.began, 1)
        return Outcome(
            self.entry.channel, str(self.entry.image), outcome, fault, changed, serving, seconds, summary
        )

    def _write(self, outcome: str, fault: str | None, back: Known | None, *, if_new: bool = False) -> bool:
        """Whether the pin was moved to `back`. A ledger that cannot be written must not undo a deploy."""
        entry, settings = self.entry, self.service.site.to_json()
        try:
            with ledger_file.updating(self.path) as book:
                channel = book.get(entry.channel)
                if if_new and channel.is_deployed and channel.deployments[-1][1].site == settings:
                    return False
                image = str(entry.image)
                line = DeployEntry(
                    now(), entry.channel, self.by, self.reason, image, outcome, fault, settings
                )
                book.add(line)
                if not (back and outcome == FAILED and channel.current == entry):
                    return False
                if moves := back.entry.release != entry.release:
                    reason = f"{entry.image.digest} did not come up: {fault}"
                    again = back.entry.as_rollback(line.time, self.by, reason)
                    book.add(replace(again, unchecked=again.registry_checks))
                image, settings = str(back.entry.image), back.service.site.to_json()
                book.add(replace(line, image=image, outcome=DEPLOYED, fault=None, site=settings))
                return moves
        except (KilnError, OSError) as error:
            note(f"warning: the ledger does not have this outcome: {error}")
            return False
