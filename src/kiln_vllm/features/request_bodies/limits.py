"""How large a request's body may be. An agent's turn with a full context is about 1 MB and 20,000 objects."""

import os
from http import HTTPStatus
from typing import Any

_VARIABLE = "KILN_MAX_BODY_MIB"
_MIB = 32
DEPTH = 128
CONTAINERS = 200_000
TOO_DEEP = f"objects and arrays may nest at most {DEPTH} deep"


class Refused(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def max_mib() -> int:
    return int(os.environ.get(_VARIABLE) or _MIB)


def check_size(size: int, mib: int) -> None:
    if size > mib << 20:
        raise Refused(
            f"The body is over the server's limit of {mib} MiB ({_VARIABLE}).",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def is_shallow(body: bytes) -> bool:
    """Whether this JSON has too few brackets to be past either limit of `check_shape`."""
    return body.count(b"[") + body.count(b"{") <= DEPTH


def check_shape(body: dict[str, Any]) -> None:
    count = 0
    for field, value in body.items():
        level, depth = [value], 1
        while level := [each for each in level if type(each) in (dict, list)]:
            depth, count = depth + 1, count + len(level)
            if depth > DEPTH:
                raise Refused(f"In {field[:40]!r}, {TOO_DEEP}.")
            if count > CONTAINERS:
                raise Refused(f"The body may hold at most {CONTAINERS} objects and arrays.")
            level = [child for each in level for child in (each.values() if type(each) is dict else each)]
