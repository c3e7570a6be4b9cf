"""What an operator has: a registry, a ledger and keys."""

import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kiln.release import programs
from tests.host.support.registry import Registry
from tests.support import oci
from tests.support.commands import kiln


@dataclass
class Site:
    """A registry, a repository in it and a ledger, all empty."""

    registry: Registry
    folder: Path

    @property
    def repository(self):
        return f"{self.registry.host}/glm"

    @property
    def ledger(self):
        return self.folder / "releases.jsonl"

    def layout(self, arm):
        return self.folder / arm if (self.folder / arm).exists() else oci.make_layout(self.folder / arm, arm)

    def push(self, arm, *options):
        return kiln("push", self.layout(arm), self.repository, *options).last_line

    def key(self, name):
        """A new cosign key pair: the private file, and the public one."""
        command = [programs.find("cosign"), "generate-key-pair", "--output-key-prefix", self.folder / name]
        subprocess.run(command, check=True, capture_output=True)
        return self.folder / f"{name}.key", self.folder / f"{name}.pub"


def crane(*words):
    return subprocess.run([programs.find("crane"), *words], check=True, capture_output=True).stdout


@contextmanager
def opened(folder, monkeypatch, secure=False):
    with Registry(folder / "registry", secure) as registry:
        site = Site(registry, folder)
        (folder / "tmp").mkdir()
        own = {"KILN_LEDGER": site.ledger, "TMPDIR": folder / "tmp", "COSIGN_PASSWORD": "for tests"}
        for name, value in {**registry.environment, **own}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(tempfile, "tempdir", None)  # or this process would not see the new TMPDIR
        yield site
