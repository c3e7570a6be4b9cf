"""One image and what travels with it, wherever it is stored."""

from functools import cached_property

from kiln.errors import KilnError
from kiln.formats import record
from kiln.formats.oci import Descriptor, Manifest
from kiln.formats.record import Record
from kiln.formats.schema import Json, decode
from kiln.release.oci import attachments
from kiln.release.oci.names import Reference, attestation_tag, record_tag, signature_tag
from kiln.release.oci.registry import Registry
from kiln.release.oci.store import Store
from kiln.release.signing import signed_lists
from kiln.system.progress import note

_PLATFORM = "linux/amd64"
_MOST_MANIFESTS = 256


class Image:
    def __init__(self, store: Store, reference: str) -> None:
        self.store = store
        self.top = self._require(reference)
        self.digest = self.top.digest
        self.reference = Reference(store.name, self.digest) if isinstance(store, Registry) else None
        self.name = str(self.reference or store.name)

    @staticmethod
    def in_registry(reference: Reference, plain_http: bool = False) -> "Image":
        image = Image(Registry(reference.repository, plain_http), reference.digest or reference.tag)
        if not reference.digest:
            note(f"{reference} is a tag, and tags can move. It is now {image.digest}, so kiln uses that.")
        return image

    def _require(self, reference: str) -> Manifest:
        manifest = self.store.manifest(reference)
        if manifest is None:
            raise KilnError(f"{self.store.name}: manifest {reference} is missing")
        return manifest

    @cached_property
    def manifests(self) -> list[Manifest]:
        """The top manifest and, if that is an index of several platforms, all below it."""
        found = [self.top]
        for manifest in found:
            for child in manifest.children:
                if all(child.digest != known.digest for known in found):
                    found.append(self._require(child.digest))
                if len(found) > _MOST_MANIFESTS:
                    raise KilnError(f"{self.name} is past the limit of {_MOST_MANIFESTS} manifests")
        return found

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest that a GPU node runs."""
        wanted = {
            child.digest
            for item in self.manifests
            for child in item.children
            if child.platform in (_PLATFORM, "")
        }
        for manifest in self.manifests:
            if manifest.config and manifest.digest in wanted | {self.digest}:
                return manifest
        raise KilnError(f"{self.name} holds no image for {_PLATFORM}")

    @cached_property
    def config(self) -> Json:
        """How the image starts: its entry point, environment, user and labels."""
        assert self.manifest.config is not None
        config = decode(self.store.document(self.manifest.config), f"{self.name}: the config").get("config")
        return config if isinstance(config, dict) else {}

    @cached_property
    def attached(self) -> Manifest | None:
        return self.store.manifest(record_tag(self.digest))

    @cached_property
    def attachments(self) -> dict[str, Descriptor]:
        return attachments.listed(self.attached, self.name) if self.attached else {}

    def attachment(self, name: str) -> bytes | None:
        return self.store.document(self.attachments[name]) if name in self.attachments else None

    @cached_property
    def record(self) -> Record | None:
        """The record, once it is seen to agree with the manifest. None if kiln did not build the image."""
        data = self.attachment(attachments.RECORD)
        return None if data is None else record.parse(data, self.digest, self.manifest, self.name)

    @property
    def record_digest(self) -> str | None:
        return self.attachments[attachments.RECORD].digest if self.record else None

    @cached_property
    def signatures(self) -> Manifest | None:
        return signed_lists.read(self.store, signature_tag(self.digest))

    @cached_property
    def attestations(self) -> Manifest | None:
        return signed_lists.read(self.store, attestation_tag(self.digest))

    @property
    def blobs(self) -> dict[str, Descriptor]:
        """Every blob of the image, and of what travels with it, by digest."""
        manifests = [*self.manifests, self.attached, self.signatures, self.attestations]
        return {blob.digest: blob for manifest in manifests if manifest for blob in manifest.blobs}
