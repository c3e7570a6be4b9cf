"""Reading and writing a namespace's objects."""

import json

from kiln.deploy.client import Client
from kiln.errors import KilnError
from kiln.formats.schema import Json
from kiln.release.ledger.site import Site


class Kubectl:
    def __init__(self, site: Site) -> None:
        where = {"--context": site.host, "--namespace": site.namespace}
        self.client = Client(["kubectl", *(f"{flag}={value}" for flag, value in where.items() if value)])

    def get(self, *words: str) -> Json | None:
        said = self.client.must("get", *words, "--ignore-not-found", "--output=json", record=False)
        found: Json | None = self.client.document(said) if "{" in said.output else None
        return found

    def apply(self, objects: list[Json], *options: str) -> None:
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        if not (said := self.client.feed(listed, "apply", "--filename=-", *options)).ok:
            raise KilnError(self.client.failure("apply", said))
