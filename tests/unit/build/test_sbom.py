"""What a scanner finds in the SBOM."""

import pytest

from kiln.build.builders import sbom

RECORD = {"arm": "default", "digest": f"sha256:{'0' * 64}", "patches": []}


def references(kind, name, version, inputs=()):
    package = {"kind": kind, "name": name, "version": version, "file": "f", "sha256": "1" * 64, "license": ""}
    listed = sbom.document(RECORD, [package], "1970-01-01T00:00:01Z", inputs)["packages"][1]
    return [reference["referenceLocator"] for reference in listed["externalRefs"]]


@pytest.mark.parametrize(
    ("name", "version", "cpe"),
    [
        ("sysroot_linux-64", "2.34", "gnu:glibc:2.34"),
        ("openssl", "3.6.5", "openssl:openssl:3.6.5"),
        ("python", "3.12.15", "python:python:3.12.15"),
        ("liblzma", "5.8.3", "tukaani:xz:5.8.3"),
        ("jq", "1!1.8+b", r"*:jq:1\!1.8\+b"),
    ],
)
def test_a_system_package_has_the_name_that_advisories_use(name, version, cpe):
    assert references("conda", name, version)[1:] == [f"cpe:2.3:a:{cpe}:*:*:*:*:*:*:*"]


def test_the_kernels_headers_do_not_pass_for_the_kernel():
    assert len(references("conda", "kernel-headers_linux-64", "5.14.0")) == 1


def test_a_local_wheel_keeps_its_name_and_is_told_from_the_published_one():
    assert references("pypi", "vllm", "1.0") == ["pkg:pypi/vllm@1.0"]
    local = [{"sha256": "1" * 64, "local": True}]
    assert references("pypi", "vllm", "1.0", local) == [f"pkg:pypi/vllm@1.0?checksum=sha256:{'1' * 64}"]
