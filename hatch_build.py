"""Put the flake and its git revision into kiln's wheel, so that an installed kiln builds the same image."""

import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CarryFlake(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        sys.path.insert(0, str(root / "src"))
        from kiln.build import source

        self.scratch = tempfile.TemporaryDirectory()
        copy = Path(self.scratch.name, "source")
        source.copy_flake(root, copy)
        if self.target_name == "wheel" and version != "editable":
            for name in source.IMAGE_SOURCES:
                build_data["force_include"][str(copy / name)] = f"kiln/flake/{name}"
        if version != "editable" and not (self.target_name == "sdist" and (root / "revision.json").exists()):
            place = "kiln/flake/" if self.target_name == "wheel" else ""
            build_data["force_include"][str(copy / "revision.json")] = f"{place}revision.json"

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
