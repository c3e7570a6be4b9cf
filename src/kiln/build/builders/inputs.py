"""Write down the store path of every pinned file."""

import json
from pathlib import Path
from typing import Any


def build(spec: dict[str, Any], out: Path) -> None:
    out.write_text(json.dumps(spec, indent=2))
