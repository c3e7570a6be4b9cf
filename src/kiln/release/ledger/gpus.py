"""How many GPUs a release takes, which the ledger must be able to say with no registry."""

from collections.abc import Mapping
from typing import Any

from kiln.formats.launch import Launch

# A line with no `gpus` stands for a profile of four ranks, which is all that version 1 knew.
_FOUR_RANKS = ("--tensor-parallel-size", "4")


def count(record: Mapping[str, Any] | None, launch: Launch) -> int:
    return launch.serve_flags(record["serve"]["args"]).gpus if record else implied(launch, has_record=False)


def implied(launch: Launch, *, has_record: bool) -> int:
    """The count for a line that gives none."""
    own = launch.serve_flags()
    if not has_record and any(name.endswith("-parallel-size") for name in own.values):
        return own.gpus
    return launch.serve_flags(_FOUR_RANKS).gpus


def to_store(record: Mapping[str, Any] | None, launch: Launch) -> int | None:
    needed = count(record, launch)
    return None if needed == implied(launch, has_record=record is not None) else needed
