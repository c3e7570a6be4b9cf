"""How the image was built, as an in-toto statement with a SLSA v1 predicate."""

from collections.abc import Mapping
from typing import Any

from kiln.build.builders.inventory.package import purl
from kiln.formats.schema import Json


def _input(pin: Json) -> Json:
    digest = {"sha256": pin["sha256"], **({"gitCommit": pin["commit"]} if "commit" in pin else {})}
    kind = "conda" if pin["kind"] == "conda" else "pypi"
    uri = purl(kind, pin["name"], pin["version"], pin["sha256"] if pin.get("local") else None)
    return {"name": pin["file"], "uri": uri, "digest": digest}


def statement(record: Mapping[str, Any], source: Json, inputs: list[Json]) -> Json:
    """`source` has kiln's git `revision` (None if unknown) and whether the tree was `dirty`.

    Its `flake`, if there is one, says the same of the user's own flake.
    """
    dependencies = [_input(pin) for pin in inputs]
    dependencies += [
        {"name": patch["name"], "digest": {"sha256": patch["sha256"]}} for patch in record["patches"]
    ]
    for name, state in {"flake": source.get("flake"), "kiln": source}.items():
        if state and state["revision"]:
            dependencies.insert(0, {"name": name, "digest": {"gitCommit": state["revision"]}})
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": f"kiln-{record['arm']}", "digest": {"sha256": record["digest"].partition(":")[2]}}
        ],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "urn:kiln:nix-flake:v1",
                "externalParameters": {"arm": record["arm"], "source": source},
                "resolvedDependencies": dependencies,
            },
            "runDetails": {"builder": {"id": "urn:kiln:nix"}},
        },
    }
