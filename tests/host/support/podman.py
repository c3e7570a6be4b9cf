"""podman, with image storage of their own and nothing of the user's."""

import os
import subprocess
import tempfile
from pathlib import Path


class Podman:
    def __init__(self, storage, run_folder):
        self.command = [
            "podman",
            f"--root={storage}",
            f"--runroot={run_folder}",
            "--runtime=runc",  # crun refuses hosts with hybrid cgroups
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
        ]
        # podman's default limits are above what a confined CI host may grant.
        self.run_options = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
        self._loaded = {}

    def __call__(self, *arguments, check=True, timeout=1200, **options):
        command = [*self.command, *map(os.fspath, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        assert not check or done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
        return done

    def load(self, layout):
        """The image id of an OCI layout."""
        if layout not in self._loaded:
            # podman names the image for the path, and a name cannot hold the + of combined arms.
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, name := layout.resolve().name.replace("+", "-")).symlink_to(layout.resolve())
                self._loaded[layout] = self("pull", "--quiet", f"oci:{name}", cwd=folder).stdout.strip()
        return self._loaded[layout]
