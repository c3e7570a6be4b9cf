"""A layer from files and folders."""

import json
from pathlib import Path
from typing import Any

from kiln.build.builders.layer import Layer, writing


def _add(layer: Layer, path: str, source: Path) -> None:
    if source.is_symlink():
        layer.link(path, str(source.readlink()))
    elif source.is_dir():
        layer.folder(path)
        for name in sorted(child.name for child in source.iterdir()):
            _add(layer, f"{path}/{name}".lstrip("/"), source / name)
    else:
        status = source.stat()
        with source.open("rb") as stream:
            layer.stream(path, stream, status.st_size, bool(status.st_mode & 0o100))


def build(spec: dict[str, Any], out: Path) -> None:
    with writing(spec["name"], out) as layer:
        for path in spec["writable"]:
            layer.folder(path, 0o1777)
        for path, source in sorted(spec["trees"].items()):
            _add(layer, path.strip("/"), Path(source))
        if spec["packages"]:
            layer.facts["packages"] = json.loads(Path(spec["packages"]).read_bytes())
