"""A machine inside this one, for programs that expect to own theirs: systemd, containerd and the kubelet.

It has its own processes, mounts and cgroups, and may not change the kernel's settings. Killing its process 1
is a power cut. It needs root.
"""

import ctypes
import os
import secrets
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.host.deploy.node import wait_for

_NEW_NETWORK = 0x40000000
_PRELUDE = """
for part in kernel vm fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
for folder in /run /dev/shm /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs $folder; done
if [ -e /dev/console ]; then mount --bind /dev/null /dev/console; fi
umount --recursive --lazy /sys/fs/cgroup
"""


def _hierarchies():
    """Each cgroup hierarchy's mount point, type and options, and this process's place in it."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for _, point, kind, options, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines()):
        if kind in ("cgroup", "cgroup2") and point.startswith("/sys/fs/cgroup"):
            name = next((name for name in own if name.split(",")[0] in options.split(",")), "")
            yield point, kind, name or "rw", Path(point + own[name])


def require_root():
    if subprocess.run(["unshare", "--mount", "--pid", "--cgroup", "--net", "--fork", "true"]).returncode:
        pytest.skip("a machine inside this one needs root, and the right to make namespaces")


@contextmanager
def booted(script, log):
    """Run a shell script as process 1. Yields the words that run a command inside."""
    name, groups, mounts = f"kiln-test-{secrets.token_hex(4)}", [], []
    for point, kind, options, place in _hierarchies():
        groups.append(place / name)
        groups[-1].mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems") if "cpuset" in options else ():
            (groups[-1] / setting).write_text((place / setting).read_text())
        if point != "/sys/fs/cgroup":
            mounts[:1] = ["mount -t tmpfs tmpfs /sys/fs/cgroup"]
        mounts.append(f"mkdir -p {point}; mount -t {kind} -o {options} cgroup {point}")
    join = "".join(f"echo $$ > {group}/cgroup.procs; " for group in groups) + 'exec "$@"'
    apart = ["unshare", "--mount-proc", "--pid", "--cgroup", "--uts", "--ipc", "--fork", "--kill-child"]
    command = ["sh", "-ec", join, "-", *apart, "sh", "-ec", "\n".join([_PRELUDE, *mounts, script])]
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file) as outer:
        children = Path(f"/proc/{outer.pid}/task/{outer.pid}/children")
        first = None
        try:
            first = int(wait_for(children.read_text, 30))
            wait_for(Path(f"/proc/{first}/root/run/booted").exists, 30)
            yield ["nsenter", f"--target={first}", "--mount", "--pid", "--cgroup", "--uts", "--ipc", "--wd=/"]
        finally:
            with suppress(ProcessLookupError):
                os.kill(first or outer.pid, signal.SIGKILL)
            outer.wait()
            for group in groups:
                for folder, _, _ in os.walk(group, topdown=False):
                    with suppress(OSError):
                        Path(folder).rmdir()


@contextmanager
def own_network():
    """This thread, and all that it starts, sees only a loopback of its own."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(_NEW_NETWORK) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), _NEW_NETWORK) == 0
