"""Running Grype on an SBOM, with a database that the user brings and no network."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.oci import encode
from kiln.release import programs
from kiln.system import files
from kiln.system.programs import run
from kiln.system.progress import note
from kiln.system.text import printable

VARIABLE = "KILN_ADVISORIES"
_SECONDS = 1800  # the published database unpacks to gigabytes


class _Fix(TypedDict):
    versions: list[str]


class _Related(TypedDict):
    id: str


class _Vulnerability(_Related):
    severity: str
    fix: _Fix


class _Artifact(TypedDict):
    id: str  # its SPDXID, without "SPDXRef-"


class Match(TypedDict):
    vulnerability: _Vulnerability
    relatedVulnerabilities: list[_Related]
    artifact: _Artifact


def database() -> Path | None:
    """The file that the environment names."""
    return Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None


class Scanner:
    def __init__(self, folder: Path, advisories: Path) -> None:
        self._folder = folder
        settings = {
            "check-for-app-update": False,
            "db": {
                "cache-dir": str(folder / "db"),
                "auto-update": False,
                "validate-age": False,  # a closed site's copy is always older than Grype's five days
                "validate-by-hash-on-start": False,  # nothing else can have touched this copy
            },
        }
        (folder / "grype.yaml").write_bytes(encode(settings))
        note(f"reading the advisories in {advisories}")
        mend = "it must be Grype's schema 6, under the name that it was published with (*.tar.zst or *.db)"
        self._ask(f"cannot read {advisories}", "db", "import", str(advisories.absolute()), mend=mend)
        status = self._ask(f"cannot read {advisories}", "db", "status", "--output=json", mend=mend)
        self.built = str(schema.decode(status, "Grype's status").get("built"))

    def matches(self, sbom: bytes, name: str) -> list[Match]:
        (self._folder / "sbom.json").write_bytes(sbom)
        output = self._ask(f"cannot scan {name}", "sbom:sbom.json", "--output=json")
        report = schema.decode(output, "Grype's report")
        return schema.typed(report.get("matches"), list[Match], "Grype's report")

    def _ask(self, failure: str, *words: str, mend: str = "") -> bytes:
        # The user's own settings do not apply, since an `ignore` rule there would hide a finding.
        home = dict.fromkeys(("HOME", "TMPDIR"), str(self._folder))
        command: list[str | Path] = [programs.find("grype"), "--config=grype.yaml", *words]
        done = run(command, cwd=self._folder, env=home, timeout=_SECONDS)
        if not done.ok:
            reason = re.sub(r"\x1b\[\d+m|\[\d+\] +ERROR ", "", done.describe(lines=1))
            raise KilnError(f"{failure}: grype {printable(reason)}{'; ' * bool(mend)}{mend}")
        return done.stdout


@contextmanager
def opened(advisories: Path) -> Iterator[Scanner]:
    if not advisories.is_file():
        raise KilnError(f"there is no database of advisories at {advisories}")
    with files.scratch() as folder:
        yield Scanner(folder, advisories)
