"""Put the layers together as an image, with its record, SBOM and provenance."""

import hashlib
import json
import shutil
from pathlib import Path

from kiln.build.builders import oci, provenance, sbom, spelling, vllm_source
from kiln.build.builders.inventory.package import Package
from kiln.build.builders.layer import writing
from kiln.errors import KilnError
from kiln.formats import flags, hold, target
from kiln.formats.oci import blob_path
from kiln.formats.record import Patch, Record, assemble
from kiln.formats.schema import Json
from kiln_vllm.environment import ENTRYPOINT, image_environment

CREATED = "1970-01-01T00:00:01Z"


def _about(layer: Path) -> Json:
    about: Json = json.loads((layer / "layer.json").read_bytes())
    return about


def _config(record: Record, image_id: str) -> Json:
    versions, made_for = record["versions"], target.of(record)
    environment = image_environment(image_id) | record["serve"]["env"]
    return {
        "Entrypoint": ENTRYPOINT,
        "Env": [f"{name}={value}" for name, value in sorted(environment.items())],
        "User": "1000:1000",
        "WorkingDir": "/tmp",
        "ExposedPorts": {"8000/tcp": {}},
        # No git revision: that would give a commit to the docs a new digest.
        "Labels": {
            "org.opencontainers.image.title": f"kiln-{record['arm']}",
            "org.opencontainers.image.description": (
                f"vLLM for {made_for.model} on {made_for.gpu}, kiln's {record['arm']} arm"
            ),
            "org.opencontainers.image.version": versions["vllm"],
            "org.opencontainers.image.created": CREATED,
            "org.opencontainers.image.vendor": "kiln",
            "kiln.arm": record["arm"],
            "kiln.target": made_for.name,
            hold.LABEL: "1",
            "kiln.gpu.arch": made_for.arch,
            "kiln.gpu.count": str(flags.parse(record["serve"]["args"]).gpus),
            **{f"kiln.versions.{name}": version for name, version in versions.items()},
        },
    }


def _profile(spec: Json, patches: list[Patch]) -> str:
    """/etc/kiln/profile.json, which kiln_vllm.facts reads."""
    profile = {
        "arm": spec["arm"],
        **spec["profile"],
        "target": spec["target"],
        "patches": [patch["name"].removesuffix(".patch") for patch in patches],
        "features": spec["features"],
        "marlin_types": spec["marlinTypes"] or None,
    }
    return json.dumps(profile, indent=2) + "\n"


def _sbom(spec: Json, record: Record, layers: dict[Path, Json]) -> Json:
    inventory = json.loads(Path(spec["inventory"], "inventory.json").read_bytes())
    marked = [
        about | {kind: str(folder) in spec[kind] for kind in ("base", "extra")}
        for folder, about in layers.items()
    ]
    return sbom.document(record, marked, [Package(**each) for each in inventory], CREATED, spec["inputs"])


def build(spec: Json, out: Path) -> None:
    out.mkdir()
    layers = {Path(folder): _about(Path(folder)) for folder in spec["layers"]}
    layers = {folder: about for folder, about in layers.items() if not about.get("omitted")}
    patched = [folder for folder, about in layers.items() if about["name"].startswith("patches")]
    switches = [feature["switch"] for feature in spec["features"] if feature["switch"]]
    with vllm_source.opened(Path(spec["vllm"]), patched) as source:
        if slips := list(spelling.faults(spec["profile"], spec["pluginFlags"], source, switches)):
            raise KilnError("\n".join(f"the arm {spec['arm']}: {slip}" for slip in slips))
    reports = [{"target": target.of(spec).to_json()}]
    for report in map(Path, spec["reports"]):
        reports.append(json.loads((report / "record.json").read_bytes()))
        shutil.copytree(report, out, ignore=shutil.ignore_patterns("record.json"), dirs_exist_ok=True)
        out.chmod(0o755)  # copytree brings the store's read-only mode along

    # An image cannot hold its own digest. This names its contents just as well, and keys its caches.
    profile = _profile(spec, [patch for about in layers.values() for patch in about.get("patches", [])])
    image_id = hashlib.sha256(
        (profile + "".join(about["diff_id"] for about in layers.values())).encode()
    ).hexdigest()
    with writing("profile", out / "profile-layer") as layer:
        layer.file("etc/kiln/image-id", f"{image_id}\n".encode())
        layer.file("etc/kiln/profile.json", profile.encode())
    layers[out / "profile-layer"] = _about(out / "profile-layer")

    abouts = list(layers.values())
    record = assemble(spec["arm"], spec["profile"], reports, abouts)
    record["digest"] = oci.write(out, spec["arm"], layers, _config(record, image_id), CREATED)
    (out / "profile-layer/blob").replace(out / blob_path(abouts[-1]["digest"]))
    shutil.rmtree(out / "profile-layer")
    documents = {
        "record.json": record,
        "sbom.spdx.json": _sbom(spec, record, layers),
        "provenance.json": provenance.statement(record, spec["source"], spec["inputs"]),
    }
    for name, document in documents.items():
        (out / name).write_text(json.dumps(document, indent=2) + "\n")
