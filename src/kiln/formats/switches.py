"""The one reader of the variables by which kiln's image is switched."""

from collections.abc import Mapping

from kiln.errors import UsageError


def is_on(switch: str, environ: Mapping[str, str]) -> bool:
    """A variable that is empty or not set is off."""
    value = environ.get(switch) or "0"
    if value not in ("0", "1"):
        raise UsageError(f"{switch} must be 0 or 1, not {value!r}")
    return value == "1"
