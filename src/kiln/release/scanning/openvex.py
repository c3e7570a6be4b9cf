"""Verdicts as OpenVEX 0.2.0 documents."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypedDict, get_args

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.oci import digest_of, encode
from kiln.formats.schema import Json
from kiln.system import times

PREDICATE = "https://openvex.dev/ns"
_CONTEXT = f"{PREDICATE}/v0.2.0"
_Status = Literal["not_affected", "affected", "fixed", "under_investigation"]
STATUSES: tuple[str, ...] = get_args(_Status)
JUSTIFICATIONS = (
    "component_not_present",
    "vulnerable_code_not_present",
    "vulnerable_code_not_in_execute_path",
    "vulnerable_code_cannot_be_controlled_by_adversary",
    "inline_mitigations_already_exist",
)
# Where a statement of each status keeps its reason. The rest use `status_notes`.
_REASONS = {"not_affected": "impact_statement", "affected": "action_statement"}

_Component = TypedDict("_Component", {"@id": str})


class _Product(_Component, total=False):
    subcomponents: list[_Component]


class _Vulnerability(TypedDict):
    name: str


class _Statement(TypedDict):
    vulnerability: _Vulnerability
    products: list[_Product]
    status: _Status


class _Document(TypedDict):
    author: str
    timestamp: str
    statements: list[_Statement]


@dataclass(frozen=True)
class Verdict:
    id: str
    purl: str  # empty for the whole image
    status: str
    justification: str
    reason: str
    by: str
    time: str

    @property
    def excuses(self) -> bool:
        return self.status in ("not_affected", "fixed")

    def describe(self) -> str:
        return ": ".join(filter(None, (self.status, self.justification, self.reason)))


def _statement(digest: str, verdict: Verdict) -> Json:
    parts = {"subcomponents": [{"@id": verdict.purl}]} if verdict.purl else {}
    optional = {
        "justification": verdict.justification,
        _REASONS.get(verdict.status, "status_notes"): verdict.reason,
    }
    return {
        "vulnerability": {"name": verdict.id},
        "products": [{"@id": f"pkg:oci/kiln@{digest.replace(':', '%3A')}", **parts}],
        "status": verdict.status,
        "timestamp": verdict.time,
        **{key: value for key, value in optional.items() if value},
    }


def document(digest: str, verdicts: Sequence[Verdict]) -> Json:
    statements = [_statement(digest, verdict) for verdict in verdicts]
    return {
        "@context": _CONTEXT,
        "@id": f"urn:kiln:vex:{digest_of(encode({'statements': statements}))}",
        "author": ", ".join(sorted({verdict.by for verdict in verdicts})),
        "timestamp": max(verdict.time for verdict in verdicts),
        "version": 1,
        "statements": statements,
    }


def _time(text: object, what: str) -> str:
    """To the second and in UTC, so that times sort as text."""
    try:
        return times.utc(datetime.fromisoformat(re.sub(r"\.\d+", "", str(text)).replace("Z", "+00:00")))
    except (ValueError, OverflowError):
        raise KilnError(f"{what} has a bad time, {text!r}") from None


def verdicts(predicate: Json, what: str) -> Iterator[Verdict]:
    """Those in a document that is attached to an image. A product is that image, or a package in it."""
    if predicate.get("@context") != _CONTEXT:
        raise KilnError(f"{what} is not OpenVEX 0.2.0, which is the version that this kiln reads")
    schema.typed(predicate, _Document, what)
    for each in predicate["statements"]:
        parts = (
            part["@id"] for product in each["products"] for part in product.get("subcomponents") or [product]
        )
        for purl in parts:
            yield Verdict(
                each["vulnerability"]["name"],
                "" if purl.startswith("pkg:oci/") else purl,
                each["status"],
                str(each.get("justification", "")),
                str(each.get(_REASONS.get(each["status"], "status_notes"), "")),
                predicate["author"],
                _time(each.get("timestamp", predicate["timestamp"]), what),
            )
