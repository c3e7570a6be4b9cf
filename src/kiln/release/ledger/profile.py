"""What the ledger keeps of an image's own profile, so that a release can be run with no registry."""

from collections.abc import Mapping
from typing import Any

from kiln.formats import flags
from kiln.formats.launch import Launch

# The flags that decide a container's ports, probes, shared memory and time to stop.
_RUNTIME_FLAGS = (
    *("host", "port", "ssl-certfile", "ssl-keyfile", "ssl-cert-reqs"),
    *("shutdown-timeout", "kv-offloading-size", "kv-offloading-backend"),
)
# A line with no `gpus` stands for a profile of four ranks, which is all that version 1 knew.
_FOUR_RANKS = ("--tensor-parallel-size", "4")


def runtime_flags(record: Mapping[str, Any] | None) -> tuple[str, ...]:
    profile = flags.parse(record["serve"]["args"] if record else ())
    return tuple(word for each in profile.settings if each.name in _RUNTIME_FLAGS for word in each.words)


def gpus(record: Mapping[str, Any] | None, launch: Launch) -> int:
    if record:
        return launch.serve_flags(record["serve"]["args"]).gpus
    return implied_gpus(launch, has_record=False)


def implied_gpus(launch: Launch, *, has_record: bool) -> int:
    """The count for a line that gives none."""
    own = launch.serve_flags()
    if not has_record and any(name.endswith("-parallel-size") for name in own.values):
        return own.gpus
    return launch.serve_flags(_FOUR_RANKS).gpus
