"""A throwaway git checkout of this kiln, for tests that edit or commit."""

import json
import shutil
import subprocess

from kiln.build import places
from kiln.build.setup import tools, venv


def scratch_cache(folder):
    """A KILN_CACHE that is empty but for kiln's own environment and uv."""
    for installed in (venv.python("cli").parents[1], tools.installed("uv").parents[1]):
        link = folder / installed.relative_to(places.cache())
        link.parent.mkdir(parents=True)
        link.symlink_to(installed)
    return folder


class Checkout:
    def __init__(self, flake, folder):
        self.root = shutil.copytree(flake.root, folder, ignore=shutil.ignore_patterns("revision.json"))
        self.git("init", "--quiet", "--initial-branch=main")
        self.commit()

    @classmethod
    def of(cls, folder):
        """Any folder, made a repository with one commit."""
        checkout = cls.__new__(cls)
        checkout.root = folder
        checkout.git("init", "--quiet", "--initial-branch=main")
        checkout.commit()
        return checkout

    def git(self, *arguments):
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=test")
        return self.git("rev-parse", "HEAD")

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new, 1))

    def kiln(self, *arguments, under=(), **options):
        command = [*under, self.root / "kiln", *arguments]
        return subprocess.run(command, cwd=self.root, capture_output=True, text=True, **options)

    def build(self, *arguments, **options):
        done = self.kiln("build", *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def result(self, name):
        return json.loads((self.root / "result" / name).read_bytes())
