"""The list of kernels to compile: each one's compiler, name and variants, and never its source."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import Literal, TypedDict

from kiln.formats import schema
from kiln.formats.schema import Json

SCHEMA = 1

Compiler = Literal["cutedsl", "deepgemm", "triton"]


class _Kernel(TypedDict):
    compiler: Compiler
    name: str
    common: Json
    variants: list[Json]


class _List(TypedDict):
    schema: int
    versions: dict[str, str]
    kernels: list[_Kernel]


@dataclass(frozen=True)
class Variant:
    compiler: Compiler
    name: str
    parameters: Json

    @property
    def text(self) -> str:
        return json.dumps([self.compiler, self.name, self.parameters], sort_keys=True)

    @property
    def label(self) -> str:
        """Its name in kernels.json, which an edit to its source keeps."""
        return f"{self.name.rpartition(':')[2]}-{hashlib.sha256(self.text.encode()).hexdigest()[:8]}"


def parse(data: bytes, what: str) -> tuple[dict[str, str], list[Variant]]:
    """The versions of the packages that the list was made with, and its variants."""
    listed = schema.typed(schema.versioned(data, what, SCHEMA), _List, what, closed=True)
    variants = (
        Variant(kernel["compiler"], kernel["name"], kernel["common"] | own)
        for kernel in listed["kernels"]
        for own in kernel["variants"]
    )
    return listed["versions"], _distinct(variants)


def read(lists: Iterable[Path]) -> list[Variant]:
    return _distinct(variant for path in lists for variant in parse(path.read_bytes(), str(path))[1])


def with_every_mix(variants: Iterable[Variant]) -> list[Variant]:
    """Where Triton's variants differ only in whether numbers are 1 or aligned, adds the mixes not yet seen.

    Those follow from the lengths in a batch, so no set of requests is sure to reach them all. A length of 1
    is the rarest, so one variant that had it stands for all of that kernel's in which the length varies.
    """
    found, alike = _distinct(variants), defaultdict(list)
    ones = {(each.name, key) for each in found for key, value in each.parameters.items() if value == "=1"}
    for each in found:
        if each.compiler == "triton":
            bare = {
                key: re.sub(r"^=1$|^i32:D?$|:D?$", "", str(value)) for key, value in each.parameters.items()
            }
            alike[each.name, _json(bare)].append(each.parameters)
    for (name, _), rows in alike.items():
        seen = {key: [*{_json(row[key]): row[key] for row in rows}.values()] for key in rows[0]}
        for key, kinds in seen.items():
            if (name, key) in ones and "i32:" in kinds and "i32:D" in kinds:
                kinds.append("=1")
        found += [
            Variant("triton", name, dict(zip(seen, mix, strict=True))) for mix in product(*seen.values())
        ]
    return _distinct(found)


def write(versions: Mapping[str, str], variants: Iterable[Variant]) -> str:
    """A line for each variant, holding only what sets it apart."""
    kernels = []
    for (compiler, name), group in groupby(_distinct(variants), lambda each: (each.compiler, each.name)):
        # As text, since 1 and True are equal in Python and different kernels.
        rows = [{f"{_json(key)}: {_json(value)}" for key, value in each.parameters.items()} for each in group]
        common = set.intersection(*rows)
        own = ",\n".join(f"    {_object(row - common)}" for row in rows)
        head = f'"compiler": {_json(compiler)}, "name": {_json(name)}'
        kernels.append(f'  {{{head},\n   "common": {_object(common)},\n   "variants": [\n{own}]}}')
    body = ",\n".join(kernels)
    return f'{{"schema": {SCHEMA},\n "versions": {_json(versions)},\n "kernels": [\n{body}]}}\n'


def _distinct(variants: Iterable[Variant]) -> list[Variant]:
    return [variant for _, variant in sorted({each.text: each for each in variants}.items())]


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _object(members: Iterable[str]) -> str:
    return f"{{{', '.join(sorted(members))}}}"
