"""The real image, used as people use other vLLM images."""

import json
import uuid

import pytest

from tests.host.image.scripts import CONFINED, last_json

OPEN_EACH = """
import ctypes, glob, json, os
names = map(os.path.basename, glob.glob("/usr/lib/python3*/site-packages/nvidia/*/lib/lib*.so*"))
def opens(name):
    try:
        return bool(ctypes.CDLL(name))
    except OSError:
        return False
print(json.dumps({name: opens(name) for name in names}))
"""


@pytest.fixture(scope="module")
def start(run_in_image):
    """Through the image's own entry point."""
    return lambda *arguments, **more: run_in_image("default", arguments=arguments, options=CONFINED, **more)


def test_a_shell_has_the_usual_tools_and_places(start):
    script = """
        set -e -o pipefail
        mkdir a && echo hello > a/b && tar -cz a | tar -xzO | awk '{ print toupper($0) }'
        curl --silent file:///etc/protocols | grep -c '^tcp 6'
        python3 -c 'import socket; print(socket.getprotobyname("udp"), socket.getservbyname("https"))'
        ps -o comm= -p 1; stat -c %a /var/tmp; realpath /var/run
        touch "$HOME/writable"; exit 7
    """
    done = start("bash", "-c", script, check=False)
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout.split() == ["HELLO", "1", "17", "443", "tini", "1777", "/run"]


def test_orphans_are_reaped(start):
    script = "orphan=$(sh -c 'true & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.1; done; echo gone"
    assert start("timeout", "120", "bash", "-c", script).stdout == "gone\n"


def test_sigterm_stops_a_server_that_has_no_handler_yet(podman, image, tmp_path):
    """vLLM has none until its imports end, and process 1 ignores a signal that it does not handle."""
    (tmp_path / "vllm").write_text("#!/usr/bin/python3\nimport time\ntime.sleep(3600)\n")
    (tmp_path / "vllm").chmod(0o755)
    name = f"kiln-test-{uuid.uuid4()}"
    options = [*podman.run_options, "--network=none", f"--volume={tmp_path}/vllm:/usr/local/bin/vllm:ro"]
    podman("run", "--detach", f"--name={name}", *options, podman.load(image()), "org/model")
    try:
        podman("stop", "--time=120", name)
        assert podman("wait", name).stdout.strip() == "143"
    finally:
        podman("rm", "--force", "--time=0", name)


def test_collect_env_works_even_with_no_gpu(start, image):
    versions = json.loads((image() / "record.json").read_text())["versions"]
    report = start("vllm", "collect-env").stdout
    assert f"flashinfer-python=={versions['flashinfer']}" in report
    assert "Architecture:" in report


def test_nvidias_libraries_open_by_bare_name(start):
    opened = last_json(start("python3", "-c", OPEN_EACH))
    assert {"libcudnn.so.9", "libnccl.so.2", "libcusparseLt.so.0", "libnvshmem_host.so.3"} <= opened.keys()
    assert [name for name, ok in opened.items() if not ok] == ["libcufile_rdma.so.1"]  # needs InfiniBand's
