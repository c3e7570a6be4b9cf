"""Hash the GPU code in a wheel, once for all arms."""

import json
import zipfile
from pathlib import Path
from typing import Any

from kiln.build.builders.places import SITE_PACKAGES
from kiln.build.gpucode import covers, scan


def build(spec: dict[str, Any], out: Path) -> None:
    scans = {}
    with zipfile.ZipFile(spec["wheel"]) as wheel:
        for name in wheel.namelist():
            if covers(path := f"{SITE_PACKAGES}/{name}"):
                with wheel.open(name) as member:
                    scans[path] = scan(member, spec["arch"])
    out.write_text(json.dumps(scans))
