"""The part of a series that changes vLLM's sources. It is all that later steps see of the patches."""

import functools
import json
from pathlib import Path
from typing import Any

from kiln.build.patching import folder
from kiln.build.patching.apply import apply_series
from kiln.build.patching.model import is_compiled


def build(spec: dict[str, Any], out: Path) -> None:
    series = [(patch["name"], Path(patch["path"]).read_bytes()) for patch in spec["patches"]]
    read = functools.partial(folder.read, Path(spec["upstream"], "tree"))
    changed = {
        path: file for path, file in apply_series(series, read, is_compiled).items() if file != read(path)
    }
    (out / "tree").mkdir(parents=True)
    folder.write(out / "tree", changed)
    (out / "paths.json").write_text(json.dumps(list(changed)))
