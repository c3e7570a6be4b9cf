"""Grype and Trivy, with no option given, on the real image's layers.

Grype unpacks each layer that it is given, so they get only the inventory and one small layer of wheels.
KILN_TEST_SCAN_LAYERS names others, or is `all`, which takes 15 GB in TMPDIR.
"""

import json
import os
import subprocess

import pytest

from kiln.build.setup import tools
from tests.host.image import trivy_database
from tests.support import advisories, oci
from tests.support.advisories import Advisory
from tests.support.commands import kiln, report

LAYERS = os.environ.get("KILN_TEST_SCAN_LAYERS", "inventory transformers").split()
SUBJECTS = ["gnu:glibc", "openssl:openssl", "python/transformers", "libpng:libpng", "ffmpeg:ffmpeg"]
SUBJECTS += ["rust-crate/pyo3", "python/resolvelib"]  # in several wheels, and vendored in pip
ADVISORIES = [Advisory(f"CVE-2099-{n}", "high", subject, "999.0.0") for n, subject in enumerate(SUBJECTS)]
OFFLINE = {
    **dict.fromkeys(("GRYPE_CHECK_FOR_APP_UPDATE", "GRYPE_DB_AUTO_UPDATE", "GRYPE_DB_VALIDATE_AGE"), "false"),
    **dict.fromkeys(("TRIVY_DISABLE_TELEMETRY", "TRIVY_SKIP_VERSION_CHECK", "TRIVY_OFFLINE_SCAN"), "true"),
    **dict.fromkeys(("TRIVY_SKIP_DB_UPDATE", "TRIVY_SKIP_JAVA_DB_UPDATE"), "true"),
}


@pytest.fixture(scope="module")
def part(image, tmp_path_factory):
    """A layout of some of the image's layers, byte for byte."""
    folder, whole = tmp_path_factory.mktemp("part"), image()
    manifest = json.loads(oci.blob(whole, oci.digest(whole)).read_bytes())
    config = json.loads(oci.blob(whole, manifest["config"]["digest"]).read_bytes())
    kept = [n for n, layer in enumerate(oci.record(whole)["layers"]) if {layer["name"], "all"} & set(LAYERS)]
    for holder, key in ((manifest, "layers"), (config, "history"), (config["rootfs"], "diff_ids")):
        holder[key] = [holder[key][n] for n in kept]
    manifest["config"] = oci.put(folder, manifest["config"]["mediaType"], json.dumps(config).encode())
    oci.put_index(folder, oci.put(folder, oci.MANIFEST, json.dumps(manifest).encode()))
    for layer in manifest["layers"]:  # both scanners refuse a blob that is a link
        oci.blob(folder, layer["digest"]).write_bytes(oci.blob(whole, layer["digest"]).read_bytes())
    return folder


def scanner(folder, name, *words):
    environment = OFFLINE | dict.fromkeys(("HOME", "TMPDIR"), str(folder))
    done = subprocess.run([tools.find(name), *words], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_grype_finds_the_same_advisories_in_the_image_as_in_the_sbom(image, part, tmp_path):
    database = advisories.write(tmp_path / "advisories.db", ADVISORIES)
    scanner(tmp_path, "grype", "db", "import", database)
    matches = json.loads(scanner(tmp_path, "grype", f"oci-dir:{part}", "--output=json"))["matches"]
    in_image = {(each["vulnerability"]["id"], each["artifact"]["version"]) for each in matches}
    found = report("scan", image(), "--advisories", database)["findings"]
    assert in_image == {(each["id"], each["package"]["version"]) for each in found}
    assert {each["id"] for each in found} == {each.id for each in ADVISORIES}


def test_trivy_finds_grypes_advisories_for_wheels_and_what_they_bundle_in_both(image, part, tmp_path):
    known = [each for each in ADVISORIES if "/" in each.subject]
    options = [f"--cache-dir={trivy_database.write(tmp_path / 'trivy', known)}", "--scanners=vuln"]

    def trivy(*subject):
        results = json.loads(scanner(tmp_path, "trivy", *subject, *options, "--format=json"))["Results"]
        found = [each for result in results for each in result.get("Vulnerabilities", [])]
        return {(each["VulnerabilityID"], each["InstalledVersion"]) for each in found}

    by_grype = report("scan", image(), "--advisories", advisories.write(tmp_path / "grype.db", known))
    wanted = {(each["id"], each["package"]["version"]) for each in by_grype["findings"]}
    assert {name for name, _ in wanted} == {each.id for each in known}
    assert trivy("image", "--input", part) == trivy("sbom", image() / "sbom.spdx.json") == wanted


def test_trivy_lists_the_system_the_crates_and_what_pip_vendors(image, part, tmp_path):
    listed = json.loads(scanner(tmp_path, "trivy", "image", "--input", part, "--format=cyclonedx"))[
        "components"
    ]
    seen = {(each["name"], each.get("version")) for each in listed}
    wanted = {
        (each["name"], each["versionInfo"])
        for each in json.loads((image() / "sbom.spdx.json").read_bytes())["packages"]
        if each["SPDXID"].startswith(
            ("SPDXRef-conda-", "SPDXRef-bundled-cargo-", "SPDXRef-bundled-pypi-resolvelib")
        )
    }
    assert len(wanted) > 500
    assert wanted - seen == set()


def test_one_command_prints_the_notices(image):
    printed = kiln("notices", image()).out
    assert "1. The source of copyleft packages" in printed
    assert "GNU GENERAL PUBLIC LICENSE" in printed
