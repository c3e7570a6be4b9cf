"""Reading and writing a namespace's objects."""

import json

from kiln.deploy.client import Client
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.release.ledger.site import Site


class Kubectl(Client):
    def __init__(self, site: Site) -> None:
        where = {"--context": site.host, "--namespace": site.namespace}
        super().__init__(["kubectl", *(f"{flag}={value}" for flag, value in where.items() if value)])

    def get(self, *words: str) -> Json | None:
        said = self.must("get", *words, "--ignore-not-found", "--output=json", record=False)
        found: Json | None = self.document(said) if "{" in said.output else None
        return found

    def apply(self, objects: list[Json], *options: str) -> None:
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        if not (said := self.feed(listed, "apply", "--filename=-", *options)).ok:
            raise KilnError(self.failure("apply", said))
