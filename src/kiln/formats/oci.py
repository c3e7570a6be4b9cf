"""The OCI documents that kiln reads and writes."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from kiln.errors import KilnError
from kiln.formats.schema import Json, decode

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
ZSTD_LAYER = "application/vnd.oci.image.layer.v1.tar+zstd"
REF_NAME = "org.opencontainers.image.ref.name"
TITLE = "org.opencontainers.image.title"
LAYOUT_MARKER = b'{"imageLayoutVersion":"1.0.0"}'

# Documents are read into memory, so their size is bounded before they are read.
DOCUMENT_LIMIT = 64 * 2**20


def encode(document: Json) -> bytes:
    return json.dumps(document, separators=(",", ":"), sort_keys=True).encode()


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


@dataclass(frozen=True)
class Descriptor:
    media_type: str
    digest: str
    size: int
    annotations: dict[str, str] = field(default_factory=dict, hash=False)
    platform: str = ""

    @staticmethod
    def of(media_type: str, data: bytes, annotations: dict[str, str] | None = None) -> "Descriptor":
        return Descriptor(media_type, digest_of(data), len(data), annotations or {})

    @staticmethod
    def parse(value: object, what: str) -> "Descriptor":
        fields = value if isinstance(value, dict) else {}
        digest, size = fields.get("digest"), fields.get("size")
        annotations, platform = fields.get("annotations") or {}, fields.get("platform") or {}
        # A digest becomes a file name, so nothing but sha256 and hex digits may pass.
        if not (isinstance(digest, str) and DIGEST.fullmatch(digest)):
            raise KilnError(f"{what} names a blob by {digest!r}, which is not a sha256 digest")
        if not (
            type(size) is int
            and size >= 0
            and isinstance(platform, dict)
            and isinstance(annotations, dict)
            and all(isinstance(text, str) for text in annotations.values())
        ):
            raise KilnError(f"{what} has a malformed descriptor for {digest}")
        runs_on = f"{platform.get('os')}/{platform.get('architecture')}" if platform else ""
        return Descriptor(str(fields.get("mediaType", "")), digest, size, annotations, runs_on)

    def to_json(self) -> Json:
        extra = {"annotations": self.annotations} if self.annotations else {}
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size, **extra}


@dataclass(frozen=True)
class Manifest:
    """An image manifest (`config` and `layers`) or an index (`children`), with its exact bytes."""

    data: bytes
    descriptor: Descriptor
    config: Descriptor | None
    layers: tuple[Descriptor, ...]
    children: tuple[Descriptor, ...]
    annotations: Json

    @staticmethod
    def parse(data: bytes, what: str) -> "Manifest":
        document = decode(data, what)
        is_index = "manifests" in document
        parts = document.get("manifests" if is_index else "layers")
        annotations = document.get("annotations") or {}
        if not (document.get("schemaVersion") == 2 and isinstance(parts, list)) or not isinstance(
            annotations, dict
        ):
            raise KilnError(f"{what} is not an OCI or Docker schema 2 manifest")
        listed = tuple(Descriptor.parse(part, what) for part in parts)
        own = Descriptor.of(str(document.get("mediaType") or (INDEX if is_index else MANIFEST)), data)
        if is_index:
            return Manifest(data, own, None, (), listed, annotations)
        return Manifest(data, own, Descriptor.parse(document.get("config"), what), listed, (), annotations)

    @staticmethod
    def build(config: Descriptor, layers: list[Descriptor], **extra: object) -> "Manifest":
        parts = {"config": config.to_json(), "layers": [layer.to_json() for layer in layers]}
        return Manifest.parse(
            encode({"schemaVersion": 2, "mediaType": MANIFEST, **parts, **extra}), "manifest"
        )

    @property
    def digest(self) -> str:
        return self.descriptor.digest

    @property
    def blobs(self) -> tuple[Descriptor, ...]:
        return (self.config, *self.layers) if self.config else ()


def index_of(named: dict[str, Manifest], **extra: object) -> bytes:
    """The index.json of a layout that holds these manifests under these names."""
    entries = [
        {**item.descriptor.to_json(), **extra, "annotations": {REF_NAME: name}}
        for name, item in named.items()
    ]
    return encode({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries})
