"""A user's plain `podman`, set up by one file, which reads the tests' images and so copies none."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

_STORAGE = """\
[storage]
driver = "overlay"
graphroot = "{folder}/root"
rootless_storage_path = "{folder}/root"
runroot = "{folder}/run"
options.additionalimagestores = ["{shared}"]
"""
_ENGINE = """\
[engine]
runtime = "runc"
tmp_dir = "{folder}/libpod"
exit_command_delay = 1
"""


@contextmanager
def own_podman(podman):
    """Yields the environment. What is in the store at the end is removed."""
    # A socket's path may be only about a hundred bytes long.
    with tempfile.TemporaryDirectory(prefix="kiln-", dir="/var/tmp", ignore_cleanup_errors=True) as folder:
        env = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        # No test may reach this machine's own Docker.
        env["DOCKER_HOST"] = f"unix://{folder}/api.sock"
        for name, text in {"CONTAINERS_STORAGE_CONF": _STORAGE, "CONTAINERS_CONF": _ENGINE}.items():
            env[name] = f"{folder}/{name}"
            Path(env[name]).write_text(text.format(folder=folder, shared=podman.folder / "root"))
        try:
            yield env
        finally:
            subprocess.run(["podman", "rm", "--all", "--force", "--time=0"], env=env, capture_output=True)
            subprocess.run(["podman", "unshare", "rm", "-rf", f"{folder}/root"], env=env, capture_output=True)
            subprocess.run(["umount", f"{folder}/root/overlay"], capture_output=True)
