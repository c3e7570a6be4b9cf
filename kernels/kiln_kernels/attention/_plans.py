"""How many blocks share a token, and how they join their results."""

from collections.abc import Callable
from typing import NamedTuple

MAX_SPLITS = 16
MAX_SPREAD_SPLITS = 4  # larger clusters are spread over the chip by their size alone


class Plan(NamedTuple):
    splits: int
    clustered: bool = True  # otherwise the results go through global memory to a second kernel
    slots: int = 0  # if more than the tokens, they are spread over so many clusters, and the rest are idle
    keeps_rows: bool = False  # in L2, since a prompt's tokens all choose from the rows of one history


def choose(tokens: int, resident_clusters: Callable[[int], int]) -> Plan:
    """The largest clusters that run at once. `resident_clusters(size)` differs between chips of one model."""
    for splits in range(min(resident_clusters(1) // tokens, MAX_SPLITS), 1, -1):
        if (slots := resident_clusters(splits)) >= tokens:
            return Plan(splits, slots=slots if splits <= MAX_SPREAD_SPLITS else 0)
    return Plan(1, keeps_rows=tokens > resident_clusters(1))
