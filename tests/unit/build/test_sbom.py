"""What the SBOM says of packages that kiln's own images do not hold. tests/image has the real ones."""

import json

import pytest

from kiln.build.builders import sbom
from kiln.build.builders.inventory import bundled, cpe, licences, ownership, wheels
from kiln.build.builders.inventory.package import Package
from kiln.errors import KilnError

RECORD = {"arm": "site", "digest": f"sha256:{'0' * 64}", "patches": []}
ACME = Package("pypi", "acme", "1.0", "MIT", "Acme")


def layer(name, *packages, **marks):
    return {"name": name, "digest": f"sha256:{'2' * 64}", "packages": packages, **marks}


def pin(name, licence=""):
    return {
        "kind": "pypi",
        "name": name,
        "version": "1.0",
        "file": "f",
        "sha256": "1" * 64,
        "license": licence,
    }


def listed(layers, inventory=(), inputs=()):
    document = sbom.document(RECORD, layers, inventory, "1970-01-01T00:00:01Z", inputs)
    parser = pytest.importorskip("spdx_tools.spdx.parser.jsonlikedict.json_like_dict_parser")
    validator = pytest.importorskip("spdx_tools.spdx.validation.document_validator")
    assert validator.validate_full_spdx_document(parser.JsonLikeDictParser().parse(document)) == []
    return {package["name"]: package for package in document["packages"]}


@pytest.mark.parametrize(
    ("name", "version", "expected"),
    [
        ("sysroot_linux-64", "2.34", "gnu:glibc:2.34"),
        ("openssl", "3.6.5", "openssl:openssl:3.6.5"),
        ("python", "3.12.15", "python:python:3.12.15"),
        ("liblzma", "5.8.3", "tukaani:xz:5.8.3"),
        ("jq", "1!1.8+b", r"*:jq:1\!1.8\+b"),
    ],
)
def test_a_system_package_has_the_name_that_advisories_use(name, version, expected):
    assert cpe.names(name, version) == [f"cpe:2.3:a:{expected}:*:*:*:*:*:*:*"]


def test_the_kernels_headers_do_not_pass_for_the_kernel():
    assert cpe.names("kernel-headers_linux-64", "5.14.0") == []


def test_a_local_wheel_keeps_its_name_and_is_told_from_the_published_one():
    for inputs, ending in {(): "", ("1" * 64,): f"?checksum=sha256:{'1' * 64}"}.items():
        local = [{"sha256": sha256, "local": True} for sha256 in inputs]
        (reference,) = listed([layer("small", pin("acme"), base=True)], [ACME], local)["acme"]["externalRefs"]
        assert reference["referenceLocator"] == f"pkg:pypi/acme@1.0{ending}"


def test_an_arms_own_layer_and_its_wheels_are_listed_and_are_not_kilns():
    found = listed([layer("site", pin("tool", "Acme's terms (2026)"), extra=True), layer("runtime")])
    assert found["tool"]["licenseDeclared"] == "LicenseRef-Acme-s-terms-2026"
    assert found["kiln-site"]["supplier"] == "Organization: The author of the arm site"
    assert (found["kiln-runtime"]["supplier"], found["kiln-runtime"]["licenseDeclared"]) == (
        "Organization: kiln",
        "NONE",
    )


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (["", "Apache License\n  Version 2.0", " Apache Software License"], "Apache-2.0"),
        (["MIT/Apache-2.0"], "MIT OR Apache-2.0"),
        (["BSD"], "LicenseRef-BSD"),  # which one is not guessed
        (["", ""], ""),
    ],
)
def test_a_licence_as_packages_write_it(stated, expected):
    assert licences.expression("acme", *stated) == expected


def test_a_wheel_that_states_almost_nothing_is_still_listed():
    package = wheels.describe(wheels.metadata(b"Name: Acme_Plugin\nVersion: 1.0\n"), [], None)
    found = listed([layer("small", pin("acme-plugin"), base=True)], [package])["acme-plugin"]
    assert (found["supplier"], found["licenseDeclared"]) == (
        "Organization: The Acme_Plugin project",
        "NOASSERTION",
    )


def test_a_bundled_librarys_version_is_read_and_never_taken_from_its_abi():
    rpm = {"name": "libgomp", "version": "8.5.0-29.el8", "purl": "pkg:rpm/almalinux/libgomp@8.5.0-29.el8"}
    files = {
        "acme.libs/libpng16-802956e1.so.16.59.0": b"\0libpng version 1.6.59\0",
        "acme.libs/libgomp-6a29c32d.so.1.0.0": b"",
        "acme.libs/libdav1d-38d127d7.so.7.0.0": b"",
        "acme.libs/libnew-0a1b2c3d.so.2.0.0": b"",
        "acme/libacme.so": b"",
        "acme-1.0.dist-info/sboms/auditwheel.cdx.json": json.dumps({"components": [rpm]}).encode(),
    }
    found = {each.name: (each.version, len(each.cpes)) for each in bundled.find(ACME, list(files), files.get)}
    assert found == {
        "libpng": ("1.6.59", 1),
        "libgomp": ("8.5.0", 1),
        "dav1d": ("unknown", 0),
        "libnew": ("unknown", 0),
    }


def test_a_file_that_no_package_owns_stops_the_build():
    files = {"usr/bin/bash": "a", "usr/lib64/libc.so.6": "b", "usr/bin/sh": "-> bash", "etc/passwd": "c"}
    packages = {
        "bash": {"usr/bin/bash": "before its prefix was set"},
        "glibc": {"usr/sysroot/libc.so.6": "b"},
    }
    ownership.check("system", files, ownership.of_system(files, packages))
    files["usr/bin/stray"] = "d"
    with pytest.raises(
        KilnError, match=r"no package owns 1 of the files in the layer system.*/usr/bin/stray"
    ):
        ownership.check("system", files, ownership.of_system(files, packages))


def test_dependencies_follow_markers_and_the_extras_that_are_asked_for():
    needs = {
        "app": ["Web[tls] (>=1.0.*)", "colour; sys_platform == 'win32'", "absent"],
        "web": ["crypto; extra == 'tls'", "colour; extra == 'cli'"],
        "crypto": [],
        "colour": [],
    }
    installed = {
        name: wheels.metadata("".join(f"Requires-Dist: {line}\n" for line in lines).encode())
        for name, lines in needs.items()
    }
    assert wheels.dependencies(installed) == {"app": ["web"], "web": ["crypto"], "crypto": [], "colour": []}
