"""Read Python packages' descriptions from their METADATA."""

import email
import email.utils
import re
from collections.abc import Iterator, Mapping, Sequence
from email.message import Message

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kiln.build.builders.inventory import licences
from kiln.build.builders.inventory.package import Package, Read

# Markers are judged for the image, and never by the kernel of the machine that builds it.
_NO_KERNEL = {"platform_release": "0", "platform_version": "0"}


def metadata(data: bytes) -> Message:
    return email.message_from_string(data.decode(errors="replace"))


def _supplier(fields: Message) -> str:
    for role in ("Author", "Maintainer"):
        named = [
            name or address for name, address in email.utils.getaddresses([fields[f"{role}-email"] or ""])
        ]
        if (who := fields[role] or ", ".join(filter(None, named))) and who != "UNKNOWN":
            return str(who)
    return f"The {fields['Name']} project"


def _source(fields: Message) -> list[str]:
    labelled = (entry.partition(",") for entry in fields.get_all("Project-URL", []))
    links = {label.strip().lower(): url.strip() for label, _, url in labelled}
    labels = ("source", "source code", "repository", "github", "homepage")
    link = next((links[label] for label in labels if label in links), fields["Home-page"])
    return [link] if link else []


def describe(fields: Message, paths: Sequence[str], read: Read) -> Package:
    """`paths` are the package's files, among which its licence texts are looked for."""
    name = canonicalize_name(fields["Name"])
    classifiers = [
        each.split("::")[-1] for each in fields.get_all("Classifier", []) if each.startswith("License")
    ]
    stated = [fields["License-Expression"] or "", fields["License"] or "", *classifiers]
    texts = {
        path: read(path).decode(errors="replace")
        for path in sorted(paths)
        if ".dist-info/licenses/" in path or licences.FILE_NAME.fullmatch(path.rpartition("/")[2])
    }
    return Package(
        "pypi",
        name,
        fields["Version"],
        licences.expression(name, *stated),
        _supplier(fields),
        source=_source(fields),
        texts=texts,
    )


def _requirements(fields: Message) -> Iterator[Requirement]:
    """Version bounds are left out: the lock has judged them, and older wheels write some that are invalid."""
    for line in fields.get_all("Requires-Dist", []):
        wanted, semicolon, marker = line.partition(";")
        yield Requirement(re.split(r"[(<>=!~@]", wanted)[0] + semicolon + marker)


def dependencies(installed: Mapping[str, Message]) -> dict[str, list[str]]:
    """What each package needs of the others, with the extras that some package asks of it."""
    stated = {name: list(_requirements(fields)) for name, fields in installed.items()}
    needs: dict[str, set[str]] = {name: set() for name in installed}
    asked = [(name, "") for name in installed]
    for name, extra in asked:  # grows as extras are found
        for requirement in stated[name]:
            other, marker = canonicalize_name(requirement.name), requirement.marker
            if other in installed and (not marker or marker.evaluate({**_NO_KERNEL, "extra": extra})):
                needs[name].add(other)
                asked += [(other, each) for each in sorted(requirement.extras) if (other, each) not in asked]
    return {name: sorted(others - {name}) for name, others in needs.items()}
