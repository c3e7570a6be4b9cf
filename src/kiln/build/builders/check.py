"""Run a check's commands with the image's own Python, inside the sandbox."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from kiln.build.builders import image_python
from kiln.errors import KilnError
from kiln.system import programs


def build(spec: dict[str, Any], out: Path) -> None:
    env = image_python.environment(spec, Path("python").absolute())
    source = Path(shutil.copytree(spec["source"], "source", copy_function=shutil.copyfile))
    for folder, _, _ in os.walk(source):
        Path(folder).chmod(0o755)
    with out.open("w") as log:
        for command in spec["commands"]:
            done = programs.run(command, cwd=source, env=env, timeout=None, output="merged")
            sys.stderr.write(done.output)
            if done.status not in spec["passing"]:
                raise KilnError(f"`{' '.join(command)}` failed")
            # Kept, so that a check that Nix has cached can still show its result.
            log.write("".join(done.output.splitlines(keepends=True)[-1:]))
