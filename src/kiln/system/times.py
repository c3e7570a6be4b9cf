"""Times as people type them, and as the ledger writes them."""

import re
from datetime import datetime, time, timedelta, timezone

from kiln.errors import UsageError


def parse(text: str, option: str, *, ahead: bool) -> datetime:
    """A time in ISO 8601, which is local unless it has a zone.

    A time of day alone is the next such moment if `ahead`, and otherwise the last one.
    """
    spelt = re.sub(r" ?(Z|UTC)$", "+00:00", text.strip(), flags=re.IGNORECASE)
    spelt = re.sub(r"^\d:", r"0\g<0>", spelt)
    try:
        if not re.match(r"\d\d:", spelt):
            return datetime.fromisoformat(spelt).astimezone(timezone.utc)
        clock = time.fromisoformat(spelt)
        now = datetime.now(clock.tzinfo)
        moment = datetime.combine(now.date(), clock)
        if (moment > now) != ahead:
            moment += timedelta(days=1 if ahead else -1)
        return moment.astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{option} takes a time such as 07:00, 2026-01-02T07:00 or 2026-01-02T06:00:00Z, not {text!r}"
        ) from None


def utc(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
