"""A folder of commands, each of which calls the `main` of one of kiln's modules."""

from pathlib import Path
from typing import Any

_SCRIPT = """\
#!/usr/bin/python3
import sys

from {module} import main

if __name__ == "__main__":
    sys.exit(main())
"""


def build(spec: dict[str, Any], out: Path) -> None:
    out.mkdir()
    for name, module in spec["programs"].items():
        (out / name).write_text(_SCRIPT.format(module=module))
        (out / name).chmod(0o755)
