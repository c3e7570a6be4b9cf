"""kiln's own podman loads a layout, whatever its arm is called."""

from kiln.build.setup import podman
from tests.support import oci


def test_an_arm_with_capitals_and_a_plus_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv(podman.FOLDER, str(tmp_path / "podman"))
    oci.make_layout(layout := tmp_path / "kiln-image-default+My-Fork")
    runtime = podman.Podman()
    assert runtime._run("image", "exists", runtime.load(layout)).ok
