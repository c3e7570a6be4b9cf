"""Run the builder that nix/run.nix names."""

import importlib
import json
import os
import sys
from pathlib import Path

from kiln.errors import KilnError

try:
    spec = json.loads(Path(os.environ["specPath"]).read_bytes())  # noqa: SIM112
    importlib.import_module(sys.argv[1]).build(spec, Path(os.environ["out"]))  # noqa: SIM112
except (KilnError, OSError) as error:
    sys.exit(f"error: {error}")
