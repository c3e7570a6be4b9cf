"""push, pin, rollback, sign and import against a real registry, with tiny images."""

import json
import shutil
import subprocess
import threading

import pytest

from kiln.build.setup import tools
from kiln.deploy.pinning import pinning
from kiln.errors import KilnError
from kiln.release import programs
from kiln.release.oci import registry
from kiln.release.oci.names import Reference, keep_tag, record_tag, signature_tag
from tests.host.release.relay import relay
from tests.host.release.site import crane, opened
from tests.host.support.registry import Registry
from tests.support import oci
from tests.support.commands import kiln, refused, report


@pytest.fixture
def site(tmp_path, monkeypatch):
    with opened(tmp_path, monkeypatch) as site:
        yield site


def digest(image):
    return image.partition("@")[2]


def test_everything_beside_the_image_travels_with_it(site):
    layout, image = site.layout("a"), site.push("a")
    assert image == f"{site.repository}@{oci.record(layout)['digest']}"
    site.registry.collect_garbage()
    for name in ("record.json", "kernels.json", "sbom.spdx.json", "provenance.json"):
        assert kiln("inspect", image, "--file", name).out == (layout / name).read_text()
    assert report("verify", image) == report("verify", layout)


def test_rolling_back_twice_goes_two_releases_back_with_their_models(site):
    a, b, c = (site.push(arm) for arm in "abc")
    kiln(
        "pin",
        "prod",
        a,
        "--model",
        "glm",
        "--model-revision",
        "r1",
        "--serve-args=--seed 1",
        "--env",
        "A=b=c",
    )
    kiln("pin", "prod", b, "--model-revision", "r2")
    kiln("pin", "prod", c)
    assert report("diff", "prod~2", "prod")["launch"]["revision"] == {"old": "r1", "new": "r2"}
    assert report("rollback", "prod")["image"] == b
    last = report("rollback", "prod", "-m", "tool calls hang", "--by", "on-call")
    assert (last["image"], last["revision"], last["args"], last["env"]) == (
        a,
        "r1",
        ["--seed", "1"],
        {"A": "b=c"},
    )
    assert (last["by"], last["reason"]) == ("on-call", "tool calls hang")
    assert last["marlin"] == report("verify", "prod")["marlin"]
    assert "no earlier release" in refused("rollback", "prod")
    assert report("rollback", "prod", "--to", digest(c)[7:15])["image"] == c
    before = site.ledger.read_bytes()
    assert "unchanged" in kiln("pin", "prod", c).err
    assert "unchanged" in kiln("rollback", "prod", "--to", c).err
    assert site.ledger.read_bytes() == before


@pytest.mark.parametrize("platforms", [None, ["arm64", "amd64"]])
def test_a_hand_built_image_survives_its_tag_moving_and_garbage_collection(site, platforms):
    by_hand = oci.make_foreign_layout(site.folder / "by-hand", platforms)
    bystander = oci.make_layout(site.folder / "bystander", "bystander")
    crane("push", bystander, f"{site.repository}:latest")
    crane("push", by_hand, f"{site.repository}:latest")
    told = kiln("pin", "prod", f"{site.repository}:latest").err
    assert "is a tag" in told
    assert oci.digest(by_hand) in told
    kiln("pin", "prod", kiln("push", site.layout("a"), f"{site.repository}:latest").last_line)
    site.registry.collect_garbage()
    assert "is missing" in refused("inspect", f"{site.repository}@{oci.digest(bystander)}")
    back = report("rollback", "prod")
    assert (back["digest"], back["record"], back["marlin"]) == (oci.digest(by_hand), None, None)
    assert "no record" in kiln("status").out
    assert report("verify", "prod") == report("verify", by_hand)
    kiln("export", "prod", site.folder / "by-hand.tar")
    imported = kiln("import", site.folder / "by-hand.tar", f"{site.registry.host}/site").last_line
    assert report("verify", imported) == report("verify", by_hand)


def test_an_image_in_dockers_own_format_keeps_its_digest_through_a_bundle(site):
    (site.folder / "layer.tar").write_bytes(oci.tar({"/by-hand": b"x"}))
    made = crane("append", "--new_layer", site.folder / "layer.tar", "--new_tag", f"{site.repository}:1")
    assert b"vnd.docker.distribution.manifest.v2" in crane("manifest", f"{site.repository}:1")
    kiln("export", f"{site.repository}:1", site.folder / "docker.tar")
    imported = kiln("import", site.folder / "docker.tar", f"{site.registry.host}/site").last_line
    assert report("pin", "prod", imported)["digest"] == digest(made.decode().strip())


@pytest.mark.parametrize("lost", ["layer", "record", "record's tag"])
def test_a_release_that_lost_a_part_is_refused_until_it_is_pushed_again(site, lost):
    a, b = site.push("a"), site.push("b")
    kiln("pin", "prod", a)
    kiln("pin", "prod", b)
    record = "sha256:" + oci.sha256((site.layout("a") / "record.json").read_bytes())
    named = oci.layer(site.layout("a"), "patches") if lost == "layer" else record
    if lost == "record's tag":
        site.registry.untag("glm", record_tag(digest(a)))
    else:
        site.registry.blob(named).unlink()
    before = site.ledger.read_bytes()
    for command in (["rollback", "prod"], ["pin", "prod", a], ["verify", "prod~1"]):
        message = refused(*command)
        assert named in message
        assert "missing" in message
    assert site.ledger.read_bytes() == before
    site.push("a")
    assert report("rollback", "prod")["image"] == a


def test_a_flipped_byte_is_refused_before_a_push_and_found_after_one(site):
    layer = oci.layer(site.layout("a"), "system")
    oci.flip(oci.blob(site.layout("a"), layer))
    assert f"{layer} is damaged" in refused("push", site.layout("a"), site.repository)
    assert crane("catalog", site.registry.host) == b""
    image = site.push("b")
    oci.flip(site.registry.blob(layer))
    assert f"{layer} is damaged" in refused("verify", image)


def test_the_first_push_of_a_digest_keeps_its_attachments(site):
    layout, image = site.layout("a"), site.push("a")
    first = (layout / "provenance.json").read_text()
    (layout / "provenance.json").write_text('{"built": "after a docs commit"}')
    assert "keeps that provenance.json" in kiln("push", layout, site.repository).err
    assert kiln("inspect", image, "--file", "provenance.json").out == first
    oci.edit_record(layout, arm="renamed")
    assert "holds a different record" in refused("push", layout, site.repository)
    assert report("inspect", image)["arm"] == "a"


def test_pinned_releases_outlive_a_retention_rule_that_expires_every_push(site):
    a, b, never_pinned = map(site.push, "abc")
    kiln("pin", "prod", a)
    kiln("pin", "prod", b)
    for image in (a, b, never_pinned):
        site.registry.untag("glm", keep_tag(digest(image)))
    site.registry.collect_garbage()
    refused("inspect", never_pinned)
    assert report("verify", "prod~1")["has_record"]
    assert report("rollback", "prod")["image"] == a


def test_a_read_only_registry_allows_a_rollback_but_no_pin_that_it_cannot_tag(site):
    a, b = site.push("a"), site.push("b")
    kiln("pin", "prod", a)
    site.registry.untag("glm", keep_tag(digest(a)))
    site.registry.restart(read_only=True)
    kiln("pin", "prod", b)
    assert "must be tagged" in refused("pin", "other", a)
    assert report("rollback", "prod")["image"] == a


def test_a_first_push_works_where_unknown_repositories_are_denied(site):
    written = []

    def hide(method, path):
        if method == "PUT":
            written.append(path)
        if method == "GET" and "/manifests/" in path and not written:
            return 403, b'{"errors": [{"code": "DENIED", "message": "no such repository for you"}]}'
        return None

    with relay(site.registry, hide) as host:
        assert report("inspect", kiln("push", site.layout("a"), f"{host}/new").last_line)["arm"] == "a"


@pytest.mark.parametrize("part", ["/manifests/", "/blobs/"])
def test_a_registry_that_hangs_does_not_keep_the_ledger_locked(site, monkeypatch, part):
    image, over = site.push("a"), threading.Event()

    def hang(method, path):
        if part in path:
            over.wait(60)

    with relay(site.registry, hang) as host, monkeypatch.context() as patch:
        patch.setattr(registry, "PATIENCE", 1)
        assert "gave no answer in 1 s" in refused("pin", "prod", image.replace(site.registry.host, host))
        over.set()
    assert report("pin", "prod", image)["image"] == image


def test_skopeo_reads_a_whole_bundle(site):
    kiln("export", site.layout("a"), site.folder / "a.tar")
    command = [tools.find("skopeo"), "inspect", "--raw", f"oci-archive:{site.folder}/a.tar:image"]
    # skopeo gives the unpacked files to root, which another user can do only in a namespace.
    manifest = subprocess.run(["unshare", "-Ur", *command], capture_output=True, check=True).stdout
    assert f"sha256:{oci.sha256(manifest)}" == oci.digest(site.layout("a"))


def test_an_approval_can_refuse_a_pin_or_store_its_evidence(site):
    def refuse(channel, image):
        raise KilnError("no evidence")

    image = Reference.parse(site.push("a"))
    with pytest.raises(KilnError, match="no evidence"):
        pinning.pin(site.ledger, "prod", image, approve=refuse)
    assert not site.ledger.exists()
    pinning.pin(site.ledger, "prod", image, approve=lambda _, seen: {"evidence": seen.digest})
    assert report("status", "prod")["evidence"] == {"evidence": image.digest}


def test_tls_and_a_password_are_each_needed_and_named(tmp_path, monkeypatch):
    with opened(tmp_path, monkeypatch, secure=True) as site:
        private, public = site.key("ours")
        image = site.push("a", "--sign", private)
        kiln("verify", image, "--key", public)
        registry.require_tls(site.registry.host)

        monkeypatch.delenv("SSL_CERT_FILE")
        assert "SSL_CERT_FILE" in refused("inspect", image)
        with pytest.raises(KilnError, match="trusted TLS"):
            registry.require_tls(site.registry.host)
        certificates = tmp_path / "certs.d" / site.registry.host
        certificates.mkdir(parents=True)
        shutil.copy(site.registry.environment["SSL_CERT_FILE"], certificates / "ca.crt")
        monkeypatch.setattr(registry, "DOCKER_CERTIFICATES", certificates.parent)
        kiln("inspect", image)
        registry.require_tls(site.registry.host, certificates)

        (site.registry.folder / "docker/config.json").write_text("{}")
        for command in (["push", site.layout("b"), site.repository], ["pin", "prod", image]):
            assert f"docker login {site.registry.host}" in refused(*command)


def test_plain_http_beyond_loopback_needs_its_flag(site, monkeypatch):
    # Only the names are judged here. No host but the test's own registry is contacted.
    for host in ("10.0.0.5:5000", "192.168.1.9", "172.16.0.1", "registry.local", "127.0.0.1.example.com"):
        assert registry.may_be_downgraded(host)
    for host in ("127.0.0.1:5000", "localhost:5000", "[::1]:5000", "registry.example.com"):
        assert not registry.may_be_downgraded(host)
    monkeypatch.setattr(registry, "is_loopback", lambda host: False)
    assert "pass --plain-http" in refused("push", site.layout("a"), site.repository)
    assert report("inspect", site.push("a", "--plain-http"), "--plain-http")["arm"] == "a"


def test_a_channel_that_demands_a_signer_takes_nothing_else(site):
    (ours, public), (theirs, _) = site.key("ours"), site.key("theirs")
    unsigned, signed = site.push("unsigned"), site.push("signed", "--sign", ours)
    kiln("pin", "prod", unsigned)
    assert f"a rollback to {unsigned} now needs" in kiln("policy", "prod", "--signer", public).err
    assert "wrong signature" in refused("pin", "prod", site.push("other", "--sign", theirs))
    assert report("pin", "prod", signed)["signer"] == report("verify", "prod")["signers"][0]
    assert "is not signed" in refused("rollback", "prod")
    crane("tag", f"{site.repository}:{signature_tag(digest(signed))}", signature_tag(digest(unsigned)))
    assert "wrong signature" in refused("rollback", "prod")
    kiln("push", unsigned, site.repository, "--sign", ours)
    site.registry.collect_garbage()
    assert report("rollback", "prod")["image"] == unsigned


def test_a_signature_covers_the_record_and_cosign_itself_accepts_it(site, monkeypatch):
    private, public = site.key("ours")
    image = site.push("a", "--sign", private)
    command = [programs.find("cosign"), "verify", "--key", public, "--insecure-ignore-tlog"]
    checked = subprocess.run([*command, "--new-bundle-format=false", image], capture_output=True, check=True)
    assert json.loads(checked.stdout)[0]["critical"]["image"]["docker-manifest-digest"] == digest(image)
    site.registry.untag("glm", record_tag(digest(image)))
    assert "the record here is missing" in refused("verify", image, "--key", public)
    oci.edit_record(site.layout("a"), patches=[])
    site.push("a")
    assert "wrong signature" in refused("verify", image, "--key", public)
    monkeypatch.setenv("COSIGN_PASSWORD", "wrong")
    assert "pushed but not signed" in refused("push", site.layout("b"), site.repository, "--sign", private)


def test_releases_reach_another_site_whole_or_as_a_difference_with_their_signatures(site):
    (ours, public), (theirs, their_public) = site.key("ours"), site.key("theirs")
    a, b = site.push("a", "--sign", ours), site.push("b", "--sign", ours)
    whole, partial = site.folder / "a.tar", site.folder / "b.tar"
    kiln("export", a, whole)
    assert report("export", b, partial, "--base", a)["bytes"] < whole.stat().st_size / 5
    with Registry(site.folder / "far") as far:
        there = f"{far.host}/glm"
        assert f"it is for a site that holds {digest(a)}" in refused("import", partial, there)
        assert "wrong signature" in refused("import", whole, there, "--key", their_public)
        assert crane("catalog", far.host) == b""
        kiln("push", site.layout("a"), there, "--sign", theirs)
        first = kiln("import", whole, there, "--key", public).last_line
        second = kiln("import", partial, there, "--key", public).last_line
        far.collect_garbage()
        assert report("verify", second, "--key", public) == report("verify", b, "--key", public)
        for key in (public, their_public):
            kiln("verify", first, "--key", key)


def test_a_swapped_marlin_library_in_a_partial_bundle_is_refused(site):
    swapped = oci.make_layout(site.folder / "swapped", on_top={oci.MOE: b"not what was built"})
    kiln("export", swapped, site.folder / "partial.tar", "--base", site.push("a"))
    assert f"{oci.MOE!r} was swapped" in refused("import", site.folder / "partial.tar", site.repository)
    assert "is missing" in refused("inspect", f"{site.repository}@{oci.digest(swapped)}")
