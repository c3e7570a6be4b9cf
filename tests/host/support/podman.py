"""kiln's own podman, as a function that fails the test if a command does."""

import os
import subprocess

from kiln.build.setup import podman


class Podman(podman.Podman):
    def __call__(self, *arguments, check=True, timeout=1200, **options):
        command = [*self.command, *map(os.fspath, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        assert not check or done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
        return done
