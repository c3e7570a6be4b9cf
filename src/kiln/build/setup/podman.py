"""podman with image storage of kiln's own, in which an upgrade and the tests run a built image."""

import json
import os
import shutil
from pathlib import Path

from kiln.build import places
from kiln.build.setup import apt
from kiln.formats.oci import blob_path, digest_of, short
from kiln.system import files, locks, programs

FOLDER = "KILN_TEST_PODMAN"


def install(*more: str) -> None:
    """Each of `more` is a program whose Debian package has its name."""
    if missing := [program for program in ("podman", "runc", *more) if not shutil.which(program)]:
        rootless = ["uidmap", "fuse-overlayfs"] if os.geteuid() else []
        apt.install(*missing, *rootless, elsewhere=f"this needs {', '.join(missing)}; install them")


def _run_root(folder: Path) -> Path:
    """podman refuses a path of over 50 bytes here, which a long home folder gives."""
    if len(path := bytes(folder / "run")) <= 50:
        return folder / "run"
    return Path(os.environ.get("XDG_RUNTIME_DIR") or "/run", f"kiln-{short(digest_of(path))}")


class Podman:
    def __init__(self) -> None:
        self.folder = Path(os.environ.get(FOLDER) or places.cache() / "podman").absolute()
        self.command = [
            "podman",
            f"--root={self.folder / 'root'}",
            f"--runroot={_run_root(self.folder)}",
            "--runtime=runc",  # crun refuses hosts with hybrid cgroups
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
        ]
        # podman's default limits are above what a confined CI host may grant.
        self.run_options = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]

    def _run(self, *words: str, cwd: Path | None = None) -> programs.Finished:
        return programs.run([*self.command, *words], cwd=cwd, timeout=None)

    def load(self, layout: Path) -> str:
        """The image id of an OCI layout. Unpacking its base layers takes minutes, the first time."""
        digest = json.loads((layout / "record.json").read_bytes())["digest"]
        manifest = json.loads((layout / blob_path(digest)).read_bytes())
        image: str = manifest["config"]["digest"].removeprefix("sha256:")
        (self.folder / "used").mkdir(parents=True, exist_ok=True)
        (self.folder / "used" / image).touch()
        if not self._run("image", "exists", image).ok:
            # Two at once would each unpack the layers that they share.
            with (
                locks.held(self.folder / "loading", "loading an image", timeout=None),
                files.scratch() as folder,
            ):
                # podman names the image for the path, and an arm's own may hold + or capitals.
                (folder / (name := f"kiln-{short(image)}")).symlink_to(layout.resolve())
                self._run("pull", "--quiet", f"oci:{name}", cwd=folder).require(f"cannot load {layout}")
        return image

    def drop_unused(self, since: float) -> None:
        """Remove the images last asked for before this time, unless the user named the folder."""
        for mark in () if os.environ.get(FOLDER) else self.folder.glob("used/*"):
            if mark.stat().st_mtime < since and self._run("rmi", "--force", "--ignore", mark.name).ok:
                mark.unlink()
