"""The record's account of the GPU code. The build stops here if kiln's Marlin would depend on the driver."""

import json
from pathlib import Path
from typing import Any

from kiln.build.gpucode import inventory, scan, summary
from kiln.build.gpucode.audit import require_marlin
from kiln.formats.record import SCHEMA


def build(spec: dict[str, Any], out: Path) -> None:
    upstream = json.loads(Path(spec["upstream"]).read_bytes())
    compiled = {path: scan(Path(file), spec["arch"]) for path, file in spec["libraries"].items()}
    listing = inventory(upstream | compiled, spec["arch"])
    if spec["hasMarlin"]:
        require_marlin(listing)
    record = {"schema": SCHEMA, "compiler_flags": spec["flags"], **summary(listing)}
    out.mkdir()
    (out / "record.json").write_text(json.dumps(record, indent=2) + "\n")
    (out / "kernels.json").write_text(json.dumps(listing, indent=1) + "\n")
