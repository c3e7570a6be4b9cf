"""The whole way out and back, with the real images."""

import hashlib
import shutil
import subprocess

import pytest

from kiln.build.setup import tools
from tests.host.release.site import opened
from tests.support import oci
from tests.support.commands import kiln, report


def sha256(path):
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


@pytest.mark.copies_the_image
def test_a_rollback_after_garbage_collection_gives_the_first_images_bytes(image, tmp_path, monkeypatch):
    stock, default = image("stock"), image("default")
    first = oci.record(stock)
    with opened(tmp_path, monkeypatch, secure=True) as site:
        private, public = site.key("release")
        kiln("policy", "prod", "--signer", public)
        for layout in (stock, default):
            pushed = kiln("push", layout, f"{site.repository}:latest", "--sign", private).last_line
            assert pushed == f"{site.repository}@{oci.record(layout)['digest']}"
            kiln("pin", "prod", pushed, "--model", "GLM-5.2")

        differs = report("diff", "prod~1", "prod")
        assert any(name.startswith("allreduce-fusion-ceiling") for name in differs["patches"])
        assert 0 < differs["pull"]["bytes"] < differs["pull"]["total_bytes"] / 100
        partial = report("export", "prod", tmp_path / "partial.tar", "--base", "prod~1")
        assert differs["pull"]["bytes"] < partial["bytes"] < differs["pull"]["total_bytes"] / 100

        back = report("rollback", "prod")
        assert (back["digest"], back["marlin"]) == (first["digest"], first["marlin"]["sha256"])
        site.registry.collect_garbage()
        assert report("inspect", "prod") == first

        # Pulled by another client than the one that pushed.
        pulled, certificates = tmp_path / "pulled", tmp_path / "certificates"
        certificates.mkdir()
        shutil.copy(site.registry.environment["SSL_CERT_FILE"], certificates / "ca.crt")
        (tmp_path / "registries.conf").touch()
        command = [
            tools.find("skopeo"),
            "--insecure-policy",
            "--registries-conf",
            tmp_path / "registries.conf",
        ]
        command += ["copy", "--quiet", "--preserve-digests", "--src-cert-dir", certificates]
        command += ["--src-authfile", site.registry.folder / "docker/config.json"]
        try:
            subprocess.run([*command, f"docker://{back['image']}", f"oci:{pulled}"], check=True)
            assert oci.digest(pulled) == first["digest"]
            hashes = {sha256(path) for path in (pulled / "blobs/sha256").iterdir()}
            assert hashes == {path.name for path in (stock / "blobs/sha256").iterdir()}
        finally:
            shutil.rmtree(pulled, ignore_errors=True)
