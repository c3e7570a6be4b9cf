"""kiln's own podman loads a layout, whatever its arm is called and wherever the cache is."""

import tempfile

from kiln.build.setup import podman
from tests.support import oci


def test_an_arm_with_capitals_and_a_plus_is_loaded_under_a_long_home(tmp_path, monkeypatch):
    monkeypatch.setenv(podman.FOLDER, str(tmp_path / "home/first.last@corp.example/.cache/kiln/podman"))
    oci.make_layout(layout := tmp_path / "kiln-image-default+My-Fork")
    with tempfile.TemporaryDirectory(dir="/tmp") as as_short_as_a_logins:
        monkeypatch.setenv("XDG_RUNTIME_DIR", as_short_as_a_logins)
        runtime = podman.Podman()
        assert runtime._run("image", "exists", runtime.load(layout)).ok
