"""Where each runtime keeps a channel's deploy lock."""

import json
import re

from kiln.deploy.client import Client
from kiln.deploy.lock import State
from kiln.errors import KilnError

_KEY = "kiln.lock"
_SECONDS = 20
_SPARE_VERSIONS = 5  # removing each at once would slow a rollback


class Volumes:
    """Docker and podman: the label of an empty volume, NAME.lock.N.

    A label never changes, so each version is a new volume. If two create it, the first label stays.
    """

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._prefix = Client(client.command), f"{name}.lock."

    def _versions(self) -> dict[int, State]:
        listed = self._client.must("volume", "ls", "--format={{.Name}} {{.Labels}}", timeout=_SECONDS)
        line = rf"^{re.escape(self._prefix)}(\d+) .*{re.escape(_KEY)}[=:]([0-9a-f]+)"
        found = re.findall(line, listed.output, re.MULTILINE)
        return {int(number): State.decode(bytes.fromhex(text).decode()) for number, text in found}

    def read(self) -> tuple[str | None, State]:
        versions = self._versions()
        return (str(max(versions)), versions[max(versions)]) if versions else (None, State())

    def swap(self, version: str | None, state: State) -> bool:
        number, label = int(version or 0) + 1, f"--label={_KEY}={state.encode().encode().hex()}"
        said = self._client.call("volume", "create", label, f"{self._prefix}{number}", timeout=_SECONDS)
        versions = self._versions()
        if not said.ok and max(versions, default=0) < number:
            raise KilnError(self._client.failure("volume create", said))
        newest = max(versions, default=0)
        older = [f"{self._prefix}{each}" for each in versions if each < newest]
        if len(older) > (_SPARE_VERSIONS if state.holder else 0):
            self._client.call("volume", "rm", *older, timeout=_SECONDS)
        return newest == number and versions[number] == state


class Lease:
    """Kubernetes: a Lease, which the API server replaces only for the version that was read."""

    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = Client(client.command), name

    def read(self) -> tuple[str | None, State]:
        said = self._client.must("get", "lease", self._name, "--ignore-not-found", "-ojson", timeout=_SECONDS)
        if '"metadata"' not in said.output:
            return None, State()
        metadata = self._client.document(said)["metadata"]
        stored = metadata.get("annotations", {}).get(_KEY)
        return metadata["resourceVersion"], State.decode(stored) if stored else State()

    def swap(self, version: str | None, state: State) -> bool:
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self._name,
                "resourceVersion": version,
                "annotations": {_KEY: state.encode()},
            },
            "spec": {"holderIdentity": state.who if state.holder else None},
        }
        verb = "replace" if version else "create"
        said = self._client.feed(json.dumps(lease), verb, "--validate=false", "-f-", timeout=_SECONDS)
        if not (said.ok or re.search(r"\((Conflict|AlreadyExists)\)", said.output)):
            raise KilnError(self._client.failure(f"{verb} lease", said))
        return said.ok
