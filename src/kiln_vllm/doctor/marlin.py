"""Hash the Marlin code that the server would load, and compare it with a record."""

from pathlib import Path

from kiln.build.gpucode import marlin_of
from kiln.build.gpucode.library import HOPPER
from kiln.errors import KilnError
from kiln.formats.record import Marlin
from kiln_vllm.doctor.finding import Finding

_MEND = "Run the image by the digest that is pinned, with nothing mounted over site-packages."


def check(recorded: Marlin, own: Marlin) -> Finding:
    """`own` is the image's account of itself, which says where else to look."""
    paths = {library["path"] for library in [*recorded["libraries"], *own["libraries"]]}
    if not paths:
        return Finding("skip", "the image has no Marlin machine code for its GPU")
    try:
        found = marlin_of({path: Path(path) for path in paths}, own.get("arch", HOPPER))
    except (OSError, KilnError) as error:
        return Finding("fail", str(error), _MEND)
    if found["sha256"] != recorded["sha256"]:
        return Finding(
            "fail", f"the hash is {found['sha256']}, and the record has {recorded['sha256']}", _MEND
        )
    files = {library["path"]: library["sha256"] for library in found["libraries"]}
    for library in recorded["libraries"]:
        if files.get(library["path"]) != library["sha256"]:
            return Finding(
                "fail", f"the kernels match, but {library['path']} is not the recorded file", _MEND
            )
    return Finding("ok", f"{found['kernels']} {found['arch']} kernels hash to {found['sha256']}, as recorded")
