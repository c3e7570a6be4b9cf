"""A real registry that is damaged, hangs or redirects, and a crane that is newer than the pinned one."""

import hashlib
import json
import shutil
import socket
import threading
import time

import pytest

from kiln.release import programs
from kiln.release.oci.crane import Crane, SilentError, UnreachableError
from kiln.release.oci.image import Image
from kiln.release.oci.layout import Layout
from kiln.release.oci.names import Reference, record_tag
from kiln.release.oci.registry import Registry
from kiln.release.oci.upload import upload
from tests.host.release.relay import relay
from tests.host.release.site import crane, opened
from tests.support import oci
from tests.support.commands import kiln, refused, report


@pytest.fixture
def site(tmp_path, monkeypatch):
    with opened(tmp_path, monkeypatch) as site:
        yield site


@pytest.mark.parametrize("kept", [20, 2_000_000])
def test_a_cut_layer_stops_a_rollback_and_a_push_until_it_is_deleted(site, kept):
    layout = oci.make_layout(site.folder / "a", on_top={"/large": hashlib.shake_128().digest(3_000_000)})
    a, layer = site.push("a"), oci.layer(layout, "extra")
    kiln("pin", "prod", a)
    kiln("pin", "prod", site.push("b"))
    stored = site.registry.blob(layer)
    stored.write_bytes(stored.read_bytes()[:kept])
    for command in (["rollback", "prod"], ["pin", "prod", a], ["push", layout, site.repository]):
        message = refused(*command)
        assert f"{layer} is damaged: it is cut short at {kept} of" in message
    named = message.partition("Delete ")[2].split()[0]
    shutil.rmtree(site.registry.folder / "storage" / named)
    site.push("a")
    assert report("rollback", "prod")["image"] == a
    assert report("verify", "prod")["ok"]


@pytest.mark.parametrize("redirected", [False, True])
def test_checking_a_whole_release_downloads_no_layer(site, redirected):
    image, fetched = site.push("a"), []

    def watch(method, path):
        if method == "GET":
            fetched.append(path.rpartition("/")[2])
        elif redirected and "/blobs/" in path and "?" not in path:  # as to an object store
            return 307, b"", ("Location", f"{path}?signed=1")
        return None

    with relay(site.registry, watch) as host:
        kiln("pin", "prod", image.replace(site.registry.host, host))
    assert oci.digest(site.layout("a")) in fetched
    assert not {layer["digest"] for layer in oci.record(site.layout("a"))["layers"]} & set(fetched)


def test_a_push_replaces_a_cut_sbom_that_an_older_kiln_let_through(site):
    layout = site.layout("a")
    whole = (layout / "sbom.spdx.json").read_text()
    (layout / "sbom.spdx.json").write_text(whole[:20])
    assert "sbom.spdx.json is not valid JSON" in refused("push", layout, site.repository)
    assert crane("catalog", site.registry.host) == b""
    cut = Image(Layout(layout), oci.digest(layout))
    upload(cut, [cut.attached], Registry(site.repository), record_tag(cut.digest))
    (layout / "sbom.spdx.json").write_text(whole)
    assert kiln("inspect", site.push("a"), "--file", "sbom.spdx.json").out == whole


def test_a_hung_upload_times_out_and_is_not_tried_again(site, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(Crane, "push", impatient(Crane.push, 2))
    with relay(site.registry, lambda method, _: method == "PATCH" and over.wait(600) and None) as host:
        message = refused("push", site.layout("a"), f"{host}/glm")
        over.set()
    assert "took none of the upload for 2 s" in message
    assert "trying again" not in message
    assert report("verify", site.push("a"))["ok"]


def impatient(push, seconds):
    """Only uploads are given little time, so that a busy machine cannot fail the steps before."""
    return lambda self, *args: push(Crane(self.repository, self.insecure, self.environment, seconds), *args)


def test_an_upload_that_keeps_moving_may_outlast_the_timeout(tmp_path, monkeypatch):
    (tmp_path / "blobs/sha256").mkdir(parents=True)
    (tmp_path / "blobs/sha256/blob").touch()
    (tmp_path / "crane").write_text(
        "#!/bin/sh\nfor _ in $(seq 40); do printf %5000s . > /dev/null; sleep 0.2; done\n"
    )
    (tmp_path / "crane").chmod(0o755)
    monkeypatch.setenv("KILN_TOOLS", str(tmp_path))
    monkeypatch.setattr(programs, "find", programs.find.__wrapped__)
    start = time.monotonic()
    Crane("127.0.0.1:1/glm", False, {"PATH": "/usr/bin:/bin"}, 6).push(tmp_path, "unused")
    assert time.monotonic() - start > 7


def test_a_registry_that_is_down_is_told_from_one_that_lacks_the_image(site, monkeypatch):
    image = Reference.parse(site.push("a"))
    site.registry.stop()
    with pytest.raises(UnreachableError, match="connection refused"):
        Image.in_registry(image)
    monkeypatch.setenv("KILN_REGISTRY_TIMEOUT", "0.5")
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(SilentError, match=r"no answer in 0\.5 s"),
    ):
        Image(Registry(f"127.0.0.1:{mute.getsockname()[1]}/glm"), image.digest)
    monkeypatch.setenv("KILN_REGISTRY_TIMEOUT", "soon")
    assert "KILN_REGISTRY_TIMEOUT takes a number" in refused("inspect", image, status=2)


@pytest.mark.parametrize(
    ("kind", "mend"), [("redirect", "turn its redirects off"), ("realm", "token service")]
)
def test_cranes_refusal_of_a_private_address_is_explained(site, kind, mend):
    """Both addresses are this test's own: the relay under a name, and the registry behind it by number."""
    image, behind = site.push("a"), f"http://{site.registry.host}"

    def send_on(method, path):
        if kind == "realm":
            return 401, b"", ("WWW-Authenticate", f'Bearer realm="{behind}/token",service="test"')
        return (307, b"", ("Location", behind + path)) if "/blobs/" in path else None

    with relay(site.registry, send_on) as host:
        named = image.replace(site.registry.host, host.replace("127.0.0.1", "localhost"))
        message = refused("verify", named, "--plain-http")
    assert f"{kind} to another private host only by name" in message
    assert mend in message


def test_a_crane_that_refuses_linked_blobs_is_given_files(site, monkeypatch):
    """conda-forge has no 0.21.7 to pin, so the pinned crane is put behind that version's rule."""
    (site.folder / "crane").write_text(
        '#!/bin/sh\n[ "$1" = push ] && [ -n "$(find "$2" -type l)" ] && '
        '{ echo "Error: layout blob sha256:0 is a symlink" >&2; exit 1; }\n'
        f'exec "{programs.find("crane")}" "$@"\n'
    )
    (site.folder / "crane").chmod(0o755)
    monkeypatch.setenv("KILN_TOOLS", str(site.folder))
    monkeypatch.setattr(programs, "find", programs.find.__wrapped__)
    pushed = kiln("push", site.layout("a"), site.repository)
    assert "refuses linked blobs" in pushed.err
    assert report("verify", pushed.last_line) == report("verify", site.layout("a"))


@pytest.mark.parametrize(
    ("source", "warned"),
    [({"dirty": False}, False), ({"dirty": True}, True), ({"dirty": False, "flake": {"dirty": True}}, True)],
)
def test_push_warns_of_a_dirty_tree(site, source, warned):
    provenance = {"predicate": {"buildDefinition": {"externalParameters": {"source": source}}}}
    (site.layout("a") / "provenance.json").write_text(json.dumps(provenance))
    assert ("dirty tree" in kiln("push", site.layout("a"), site.repository).err) == warned
