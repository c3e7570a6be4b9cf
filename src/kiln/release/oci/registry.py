"""One repository of a registry, reached through crane, which reads the user's Docker credentials."""

import ipaddress
import os
import re
import weakref
from pathlib import Path

from kiln.errors import KilnError, UsageError
from kiln.formats.oci import DIGEST, Manifest
from kiln.release.oci.crane import AbsentError, Crane, UnreachableError
from kiln.release.oci.names import is_loopback
from kiln.release.oci.store import Chunks, MissingBlobError, Store

# Seconds of silence to bear, unless KILN_REGISTRY_TIMEOUT says otherwise.
PATIENCE = 30
DOCKER_CERTIFICATES = Path("/etc/docker/certs.d")


def _patience() -> float:
    given = os.environ.get("KILN_REGISTRY_TIMEOUT")
    if given and not (re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", given) and float(given)):
        raise UsageError(f"KILN_REGISTRY_TIMEOUT takes a number of seconds above 0, not {given!r}")
    return float(given or PATIENCE)


def _hostname(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def may_be_downgraded(host: str) -> bool:
    """Whether crane, unasked, would fall back to plain HTTP for this host, which is not loopback."""
    name = _hostname(host)
    if is_loopback(name):
        return False
    try:
        return ipaddress.ip_address(name).is_private or "::1" in name
    except ValueError:
        return name.endswith((".local", ".localhost")) or "127.0.0.1" in name


def require_tls(host: str, certificates: Path | None = None) -> None:
    # Imported here because they take longer to load than the rest of kiln, and few hosts need them.
    import http.client
    import ssl
    import urllib.error
    import urllib.request

    context = ssl.create_default_context()
    for authority in certificates.glob("*.crt") if certificates else ():
        context.load_verify_locations(authority)
    try:
        urllib.request.urlopen(f"https://{host}/v2/", timeout=_patience(), context=context).close()
    except urllib.error.HTTPError:
        return  # any answer shows that TLS works
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, OSError) and not isinstance(reason, ssl.SSLError):
            raise UnreachableError(
                f"{host} does not answer over trusted TLS ({reason}); if it is up, and is meant to have "
                "no TLS, pass --plain-http"
            ) from error
        raise KilnError(
            f"{host} does not answer over trusted TLS ({reason}); "
            "name its CA's certificate in SSL_CERT_FILE, or pass --plain-http if it is meant to have no TLS"
        ) from error


class Registry(Store):
    def __init__(self, repository: str, plain_http: bool = False) -> None:
        self.name = repository
        self.host = repository.partition("/")[0]
        self.environment = dict(os.environ)
        certificates = DOCKER_CERTIFICATES / self.host
        if os.access(certificates, os.R_OK):
            folders = os.environ.get("SSL_CERT_DIR", "/etc/ssl/certs")
            # The folder's own name may hold a colon, which is also this list's separator.
            opened = os.open(certificates, os.O_RDONLY)
            weakref.finalize(self, os.close, opened)
            self.environment["SSL_CERT_DIR"] = f"/proc/{os.getpid()}/fd/{opened}:{folders}"
        if not plain_http and may_be_downgraded(self.host):
            require_tls(self.host, certificates if os.access(certificates, os.R_OK) else None)
        # crane tries HTTP on the usual loopback names by itself, and still checks a certificate there.
        usual = _hostname(self.host) in ("127.0.0.1", "::1") or self.host.startswith("localhost:")
        self.insecure = plain_http or (is_loopback(_hostname(self.host)) and not usual)
        self._crane = Crane(repository, self.insecure, self.environment, _patience())

    def raw_manifest(self, reference: str) -> bytes | None:
        try:
            return self._crane.ask("manifest", self._at(reference), doing=f"read manifest {reference}")
        except AbsentError:
            return None

    def raw_blob(self, digest: str) -> Chunks:
        try:
            yield from self._crane.download(self._at(digest), f"read blob {digest}")
        except AbsentError:
            raise MissingBlobError(self.name, digest) from None

    def tags(self) -> list[str]:
        try:
            return self._crane.ask("ls", self.name, doing="list tags").decode(errors="replace").split()
        except UnreachableError:
            raise
        except KilnError:  # mirrors and some accounts may pull, but not list
            return []

    def require_blobs(self, manifest: Manifest) -> None:
        """Make sure that the registry has every blob of an image at its full size.

        Only a layer that is in doubt is downloaded. `kiln verify` finds a changed byte.
        """
        sound, sizes = self._crane.layer_sizes(self._at(manifest.digest))
        doubted = [layer for layer in manifest.layers if sizes.get(layer.digest) != layer.size]
        # crane also minds oddities in a config that no runtime does.
        for blob in doubted + ([manifest.config] if manifest.config and not sound else []):
            for _ in self.blob(blob):
                pass

    def tag(self, digest: str, tag: str) -> None:
        """Point a tag at a manifest. If it points there already, no right to write is needed."""
        present = self.manifest(tag)
        if present is None or present.digest != digest:
            self._crane.ask("tag", self._at(digest), tag, doing=f"tag {digest}")

    def upload(self, layout: Path, tag: str) -> None:
        """Push a layout's one manifest. Blobs that the repository has are not opened, and may be absent."""
        self._crane.push(layout, self._at(tag))

    def _at(self, reference: str) -> str:
        return f"{self.name}{'@' if DIGEST.fullmatch(reference) else ':'}{reference}"
