"""Signatures and attestations in a real registry, as kiln and cosign itself read them."""

import base64
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kiln.errors import KilnError
from kiln.release import programs
from kiln.release.oci.names import signature_tag
from kiln.release.signing import cosign as signer
from tests.host.release.relay import relay
from tests.host.release.site import crane, opened
from tests.support import oci
from tests.support.commands import kiln, refused, report

SAMPLES = Path(__file__).parents[2] / "samples"
# How a site with no transparency log checks the tagged format.
OFFLINE = ("--insecure-ignore-tlog", "--new-bundle-format=false")


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3] / "src"))
    with opened(tmp_path, monkeypatch) as site:
        yield site


def cosign(*words):
    done = subprocess.run([programs.find("cosign"), *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def signatures(site, image):
    return json.loads(crane("manifest", f"{site.repository}:{signature_tag(image.partition('@')[2])}"))[
        "layers"
    ]


def test_two_signers_who_write_at_the_same_moment_both_keep_their_signature(site):
    keys, image = [site.key(name) for name in ("one", "two")], site.push("a")
    first_waits, second_is_done = threading.Event(), threading.Event()

    def hold(method, path):
        """The worst order: the first has read the list, and writes it only once the second has left."""
        if method == "PUT" and path.endswith(".sig") and not first_waits.is_set():
            first_waits.set()
            second_is_done.wait(600)

    with relay(site.registry, hold) as host:
        command = [
            sys.executable,
            "-m",
            "kiln",
            "push",
            site.layout("a"),
            f"{host}/glm",
            "--sign",
            keys[0][0],
        ]
        with subprocess.Popen(command, env={**os.environ, "KILN_REGISTRY_TIMEOUT": "600"}) as first:
            try:
                assert first_waits.wait(600)
                site.push("a", "--sign", keys[1][0])
            finally:
                second_is_done.set()
    assert first.returncode == 0
    for _, public in keys:
        kiln("verify", image, "--key", public)
        cosign("verify", "--key", public, *OFFLINE, image)
    assert "wrong signature" in refused("verify", image, "--key", site.key("other")[1], "--key", keys[0][1])


def test_a_registry_with_immutable_tags_that_wants_the_image_first_takes_two_keys(site):
    """These are Harbor's rules, in front of a real registry."""
    (ours, public), (theirs, their_public) = site.key("ours"), site.key("theirs")
    digest, bundle, written = oci.digest(site.layout("a")), site.folder / "a.tar", set()
    kiln("export", site.push("a", "--sign", ours), bundle)

    def harbor(method, path):
        tag = path.partition("/manifests/")[2]
        if method != "PUT" or not tag or tag.startswith("sha256:"):
            return None
        if tag in written:
            return 412, b'{"errors": [{"code": "PRECONDITION", "message": "configured as immutable"}]}'
        if (".sig" in tag or ".att" in tag) and f"kiln-{digest[7:]}" not in written:
            return 404, b'{"errors": [{"code": "NOT_FOUND", "message": "artifact not found"}]}'
        return written.add(tag)

    with relay(site.registry, harbor) as host:
        imported = kiln("import", bundle, f"{host}/site", "--key", public)
        assert "trying again" not in imported.err
        image = imported.last_line
        assert "exempt *.sig and *.att" in kiln("push", image, f"{host}/site", "--sign", theirs).err
        kiln("export", image, bundle)
        for key in (public, their_public):
            kiln("verify", image, "--key", key)
            kiln("verify", bundle, "--key", key)
    cosign(
        "verify",
        "--key",
        their_public,
        *OFFLINE,
        kiln("import", bundle, f"{site.registry.host}/open").last_line,
    )


def test_cosign_finds_the_sbom_and_provenance_and_checks_them_at_another_site(site):
    layout, (private, public) = site.layout("a"), site.key("ours")
    definition = {"buildDefinition": {"buildType": "urn:kiln:nix-flake:v1"}}
    (layout / "provenance.json").write_text(json.dumps({"predicate": definition}))
    image = site.push("a")
    site.registry.collect_garbage()
    tree = cosign("tree", image)
    for name in ("sbom.spdx.json", "provenance.json"):
        assert oci.sha256((layout / name).read_bytes()) in tree
    site.push("a", "--sign", private)
    signed = report("verify", image)
    site.push("a", "--sign", private)
    assert report("verify", image) == signed
    assert len(signatures(site, image)) == 1
    kiln("export", image, site.folder / "a.tar")
    far = kiln("import", site.folder / "a.tar", f"{site.registry.host}/site").last_line
    site.registry.collect_garbage()
    sbom = json.loads((layout / "sbom.spdx.json").read_bytes())
    for kind, predicate in (("spdxjson", sbom), ("slsaprovenance1", definition)):
        envelope = json.loads(cosign("verify-attestation", "--key", public, "--type", kind, *OFFLINE, far))
        assert json.loads(base64.b64decode(envelope["payload"]))["predicate"] == predicate


def test_a_signature_that_cosign_wrote_is_accepted_and_kept(site):
    """The first release of kiln signed in this way."""
    (ours, _), (theirs, public), image = site.key("ours"), site.key("theirs"), site.push("a")
    old = ("--new-bundle-format=false", "--use-signing-config=false", "--tlog-upload=false")
    cosign("sign", "--yes", "--key", theirs, *old, image)
    site.push("a", "--sign", ours)
    kiln("verify", image, "--key", public)
    assert len(signatures(site, image)) == 2


def imported(folder, algorithm):
    make = ["openssl", "genpkey", "-out", folder / "pem", "-algorithm", *algorithm.split()]
    subprocess.run(make, check=True, capture_output=True)
    cosign("import-key-pair", "--yes", "--key", folder / "pem", "-o", folder / "own")
    return str(folder / "own.key")


@pytest.mark.parametrize(
    "algorithm", ["EC -pkeyopt ec_paramgen_curve:P-256", "RSA -pkeyopt rsa_keygen_bits:3072"]
)
def test_signing_and_checking_need_no_deprecated_flag(tmp_path, monkeypatch, algorithm):
    monkeypatch.setenv("COSIGN_PASSWORD", "for tests")
    used, run = [], signer.run
    monkeypatch.setattr(signer, "run", lambda command, **how: used.extend(command) or run(command, **how))
    key = signer.Signer(imported(tmp_path, algorithm))
    signature = key.sign(b"payload")
    assert signer.verifies(key.public_key, b"payload", signature)
    assert not signer.verifies(key.public_key, b"another", signature)
    flags = {str(word).partition("=")[0] for word in used}
    assert "--key" in flags
    assert not flags & {"--new-bundle-format", "--tlog-upload", "--signature", "--use-signing-config"}


def test_a_key_whose_signature_cosign_would_reject_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("COSIGN_PASSWORD", "for tests")
    with pytest.raises(KilnError, match="neither P-256 nor RSA"):
        signer.Signer(imported(tmp_path, "EC -pkeyopt ec_paramgen_curve:P-384"))


@pytest.mark.parametrize("schema", [1, 2])
def test_a_stored_bundle_with_attestations_still_imports_whole(site, schema):
    bundle, public = SAMPLES / f"bundle-{schema}-attested.tar", SAMPLES / "bundle-1-attested.pub"
    image = kiln("import", bundle, site.repository, "--key", public).last_line
    assert report("verify", image) == report("verify", bundle)
    cosign("verify-attestation", "--key", public, "--type", "spdxjson", *OFFLINE, image)
