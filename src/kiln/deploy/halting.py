"""`kiln stop`: stop a channel's server so that it stays stopped, also after a reboot, until a deploy."""

from pathlib import Path

from kiln.deploy import lock, render
from kiln.deploy.nodes import node_for
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.release.ledger import ledger_file
from kiln.release.ledger.entries import StopEntry, author, now
from kiln.system.progress import note


def stop(path: Path, name: str, flags: Json, *, reason: str, by: str | None) -> bool:
    """Whether there was anything to stop."""
    channel, by = ledger_file.read(path).channel(name), by or author()
    node = node_for(render.service(channel, site=channel.site.with_flags(flags)))
    try:
        with lock.held(node.lock_store(), "stop", overtakes=lambda state: True) as held:
            node.guard(held)
            if (seen := node.serving()) is None:
                raise KilnError(f"{node.service.site.runtime} has no server of {name}; nothing was stopped")
            if seen.is_halted and not seen.running:
                return False
            note(f"stopping {seen.name}, which first finishes its requests")
            held.note(stopping=seen.id)
            node.halt()
            with ledger_file.updating(path) as book:
                book.add(StopEntry(now(), name, by, reason))
            return True
    except lock.Overtaken as reason_why:
        raise KilnError(f"the stop did not finish, as {reason_why}") from None
