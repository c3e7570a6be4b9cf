"""Compare each library of GPU code on disk with the record that the build left in the image."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from kiln.build.gpucode.listing import PRECOMPILED
from kiln.formats.schema import Json
from kiln_vllm.doctor.finding import Finding

_MEND = "Pull the image again by its digest, and mount nothing over site-packages."


def check(recorded: Sequence[Mapping[str, str]]) -> Finding:
    for library in recorded:
        digest = hashlib.sha256()
        try:
            with Path(library["path"]).open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        except OSError as error:
            return Finding("fail", f"cannot read {library['path']}: {error.strerror}", _MEND)
        if digest.hexdigest() != library["sha256"]:
            return Finding("fail", f"{library['path']} is not the file that was built", _MEND)
    return Finding("ok", f"{len(recorded)} libraries of GPU code have their recorded hashes")


def check_precompiled(recorded: Json, own: Json) -> Finding | None:
    """None if neither the record nor the image's account of itself has such kernels."""
    wanted, held = (
        [
            each
            for each in record.get("gpu_code", {}).get("libraries", [])
            if each["path"] == f"/{PRECOMPILED}"
        ]
        for record in (recorded, own)
    )
    if not wanted:
        return (
            Finding("fail", "the image has precompiled kernels, and the record none", _MEND) if held else None
        )
    if (finding := check(wanted)).status != "ok":
        return finding
    return Finding("ok", f"{wanted[0]['kernels']} kernels hash to {wanted[0]['sha256']}, as recorded")
