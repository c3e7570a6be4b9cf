"""The record's list of the files that an arm's extra layers replace, which no package version would show."""

import json
from pathlib import Path
from typing import Any


def build(spec: dict[str, Any], out: Path) -> None:
    files: dict[str, str] = {}
    overwrites = {}
    for layer in [*spec["below"], *spec["extra"]]:
        own = json.loads(Path(layer, "files.json").read_bytes())
        if layer in spec["extra"]:
            name = json.loads(Path(layer, "layer.json").read_bytes())["name"]
            for path, contents in own.items():
                if files.get(path, contents) != contents and "/__pycache__/" not in path:
                    overwrites[f"/{path}"] = {"layer": name, "contents": contents}
        files |= own
    out.mkdir()
    (out / "record.json").write_text(json.dumps({"overwrites": dict(sorted(overwrites.items()))}))
