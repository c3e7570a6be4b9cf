"""The SBOM and the notices of the real images, held against the SPDX project's tools and the files."""

import csv
import json
import os
import re
import tarfile
from pathlib import Path

import pytest
import zstandard
from ntia_conformance_checker import SbomChecker

from kiln.formats import notices

STOCK, DEFAULT = (Path(json.loads(os.environ["KILN_IMAGES"])[arm]) for arm in ("stock", "default"))
TARGETS = [Path(layout) for layout in json.loads(os.environ["KILN_TARGET_IMAGES"])]
BASE = Path(os.environ["KILN_BASE_TREE"])
SBOM = json.loads((DEFAULT / "sbom.spdx.json").read_bytes())
BY_ID = {package["SPDXID"]: package for package in SBOM["packages"]}


def related(name, kind):
    edges = [edge for edge in SBOM["relationships"] if edge["relationshipType"] == kind]
    return {BY_ID[e["relatedSpdxElement"]]["name"] for e in edges if e["spdxElementId"] == f"SPDXRef-{name}"}


@pytest.fixture(scope="module")
def inventory():
    layers = json.loads((DEFAULT / "record.json").read_bytes())["layers"]
    (digest,) = [layer["digest"] for layer in layers if layer["name"] == notices.LAYER]
    with (
        zstandard.open(DEFAULT / "blobs" / digest.replace(":", "/")) as stream,
        tarfile.open(fileobj=stream, mode="r|") as archive,
    ):
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


@pytest.fixture(scope="module")
def elf_files():
    def is_elf(path):
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    paths = (
        Path(folder, name)
        for folder, _, names in os.walk(BASE)
        for name in names
        if not name.endswith((".py", ".pyc", ".h", ".hpp"))
    )
    return [f"/{path.relative_to(BASE)}" for path in paths if not path.is_symlink() and is_elf(path)]


@pytest.mark.parametrize("layout", sorted({STOCK, *TARGETS}), ids=lambda layout: layout.name[33:])
def test_the_spdx_validator_and_the_ntia_checker_accept_it(layout):
    checker = SbomChecker(str(layout / "sbom.spdx.json"), validate=True)
    assert [message.validation_message for message in checker.validation_messages] == []
    assert checker.compliant
    listed = {(package.name, package.version) for package in checker.doc.packages}
    record = json.loads((layout / "record.json").read_bytes())
    assert {(each["name"], each["version"]) for each in record["packages"]} <= listed


def test_each_package_but_kilns_own_has_a_licence():
    """If this fails after a pin moved, add to licences.py or libraries.py in builders/inventory."""
    unlicensed = [each for each in SBOM["packages"] if each["licenseDeclared"] in ("NONE", "NOASSERTION")]
    assert [each["name"] for each in unlicensed if each["supplier"] != "Organization: kiln"] == []
    assert {"kiln-runtime", "kiln-kernels", "kiln-marlin"} <= {each["name"] for each in unlicensed}


def test_what_packages_need_and_bundle():
    assert {"torch", "fastapi"} <= related("pypi-vllm", "DEPENDS_ON")
    assert "nvidia-cublas" in related("pypi-cuda-toolkit", "DEPENDS_ON")  # only through an extra
    assert "openssl" in related("conda-python", "DEPENDS_ON")
    assert {"openssl", "pyo3"} <= related("pypi-cryptography", "CONTAINS")
    assert "ffmpeg" in related("pypi-opencv-python-headless", "CONTAINS")
    assert "urllib3" in related("conda-pip", "CONTAINS")
    # Pillow's own SBOM names libimagequant, which is GPL, as optional. The wheel does not hold it.
    assert related("pypi-pillow", "CONTAINS") & {"libpng", "libimagequant"} == {"libpng"}


def test_every_elf_file_belongs_to_a_listed_package(inventory, elf_files):
    listed = {re.sub(r"[-_.]+", "-", package["name"].lower()) for package in SBOM["packages"]}
    owned = {}
    for record in (json.loads(data) for path, data in inventory.items() if "/conda-meta/" in path):
        owned |= dict.fromkeys(record["files"], record["name"])
    for record in BASE.glob("usr/lib/python3*/site-packages/*.dist-info/RECORD"):
        site, name = f"/{record.parents[1].relative_to(BASE)}", record.parent.name.partition("-")[0]
        owned |= {
            os.path.normpath(f"{site}/{row[0]}"): name for row in csv.reader(record.read_text().splitlines())
        }
    assert owned["/usr/lib64/libc.so.6"] == "sysroot_linux-64"
    assert len(elf_files) > 1000
    assert [
        path for path in elf_files if re.sub(r"[-_.]+", "-", owned.get(path, "").lower()) not in listed
    ] == []


def test_every_library_that_auditwheel_copied_is_a_package_of_its_own(elf_files):
    named = {word for package in SBOM["packages"] for word in package.get("comment", "").split()}
    copied = {path for path in elf_files if ".libs/" in path}
    assert len(copied) > 40
    assert copied - named == set()


def test_the_notices_give_texts_and_sources(inventory):
    _, sources, packages, texts = re.split(r"\n=+\n\d\. .*\n=+\n", inventory[notices.NOTICES].decode())
    copyleft = [each for each in SBOM["packages"] if "GPL" in each["licenseDeclared"]]
    for package in copyleft:
        title = re.escape(f"{package['name']} {package['versionInfo']} (")
        assert re.search(rf"(?m)^{title}.*(\n    .*)+(https?|ftp)://", sources), package["name"]
    assert re.search(r"(?m)^bash .*\n    \S+/bash-[\d.]+tar\.gz\n    \S+/bash-feedstock at \w{40}$", sources)
    for name, words in {
        "tar": "GNU GENERAL PUBLIC LICENSE",
        "nvidia-cublas": "NVIDIA",
        "torch": "Redistribution",
    }.items():
        numbers = re.findall(r"text (\d+):", re.search(rf"(?m)^{name} .*\n(    .*\n)+", packages)[0])
        assert any(
            words in re.search(rf"(?s)- text {n} -+\n(.*?)(\n-+ text |$)", texts)[1] for n in numbers
        ), name
