"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    mend: str = ""
