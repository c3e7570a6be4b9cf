"""record.json: what is in an image. Its type, how it is put together, and how it is read.

A part that not every record has is optional. Parts that this kiln does not know are kept.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.features import Feature
from kiln.formats.oci import Manifest
from kiln.formats.schema import Json

SCHEMA = 1


class Patch(TypedDict):
    name: str
    sha256: str


class Library(TypedDict):
    path: str
    sha256: str


class _Marlin(TypedDict):
    sha256: str
    libraries: list[Library]


class Marlin(_Marlin, total=False):
    arch: str
    kernels: int


class _GpuCode(TypedDict):
    libraries: list[Library]


class GpuCode(_GpuCode, total=False):
    arch: str
    needs_ptx: list[Json]
    oldest_driver: Json


class Serve(TypedDict):
    args: list[str]
    env: dict[str, str]


class Package(TypedDict):
    name: str
    version: str
    kind: str


class Layer(TypedDict):
    name: str
    digest: str
    size: int


class Csrc(TypedDict):
    units: dict[str, list[str]]  # each source file that was compiled for the patches, with its own flags
    operators: list[str]
    skipped: list[str]


class Overwrite(TypedDict):
    layer: str
    contents: str  # a sha256, or "-> TARGET" for a link


class _Record(TypedDict):
    schema: int
    digest: str
    arm: str
    versions: Json
    compiler_flags: dict[str, list[str]]
    marlin: Marlin
    gpu_code: GpuCode
    patches: list[Patch]
    serve: Serve
    layers: list[Layer]
    packages: list[Package]


class Record(_Record, total=False):
    target: Json  # read it through kiln.formats.target
    features: list[Feature]
    csrc: Csrc
    overwrites: dict[str, Overwrite]  # by path: what extra layers put over other layers' files
    not_precompiled: list[str]  # patched files, whose listed kernels compile at start-up after all


def assemble(arm: str, serve: Serve, reports: Iterable[Json], layers: Sequence[Mapping[str, Any]]) -> Record:
    """`reports` are the parts that other build steps measured, and `layers` each layer's layer.json.

    The digest is left empty, since the image's labels are made from the rest.
    """
    record: Json = {"schema": SCHEMA, "digest": "", "arm": arm}
    for report in reports:
        record |= {key: value for key, value in report.items() if key != "schema"}
    record["patches"] = [patch for layer in layers for patch in layer.get("patches", [])]
    record["serve"] = serve
    record["layers"] = [{key: layer[key] for key in Layer.__annotations__} for layer in layers]
    record["packages"] = [{key: each[key] for key in Package.__annotations__} for each in packages(layers)]
    return schema.typed(record, Record, "the new image's record")


def packages(layers: Sequence[Mapping[str, Any]]) -> list[Json]:
    """All that the layers say of their packages, in the record's order."""
    found = [package for layer in layers for package in layer.get("packages", [])]
    return sorted(found, key=lambda package: (package["kind"], package["name"]))


def parse(data: bytes, digest: str, manifest: Manifest, place: str) -> Record:
    """Read a record, and hold it against the image that it came with."""
    what = f"{place}: record.json"
    record = schema.typed(schema.versioned(data, what, SCHEMA), Record, what)
    if record["digest"] != digest:
        raise KilnError(f"{what} describes {record['digest']!r}, but the image is {digest}")
    recorded = [(layer["digest"], layer["size"]) for layer in record["layers"]]
    actual = [(layer.digest, layer.size) for layer in manifest.layers]
    if recorded != actual:
        differing = sorted({digest for digest, _ in set(recorded) ^ set(actual)})
        raise KilnError(f"{what} and the manifest disagree on the layers: {differing or 'their order'}")
    return record
