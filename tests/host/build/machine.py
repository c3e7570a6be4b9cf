"""A throwaway machine: this one's programs, read-only, with an /etc, /nix, users and network of its own.

Nothing done in it reaches this machine's store, settings or users. Making one takes root.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

USER = "ada"
_SHARED = ("bin", "lib", "lib64", "sbin", "usr")
_START = """
set -e
root=$1; shift
mount --bind "$root" "$root"
while [ $# -gt 0 ]; do mkdir -p "$root$2"; mount --bind -o ro "$1" "$root$2"; shift 2; done
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
cd "$root"
pivot_root . old
umount --lazy /old
mount --rbind / /jail
echo ready
read -r _
"""
_LOOPBACK_UP = (
    "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x49))"
)


def can_make_one():
    trial = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "true"]
    return os.geteuid() == 0 and subprocess.run(trial, capture_output=True).returncode == 0


class Machine:
    def __init__(self, root, holder):
        self.root, self.holder = root, holder

    def _command(self, script, user, jailed):
        spaces = f"/proc/{self.holder.pid}/ns"
        command = [
            "nsenter",
            f"--mount={spaces}/mnt",
            f"--net={spaces}/net",
            f"--pid={spaces}/pid_for_children",
        ]
        # The kernel refuses user namespaces under chroot, as Ubuntu 24.04 does everywhere.
        command += ["chroot", "/jail"] if jailed else []
        command += [
            "setpriv",
            f"--reuid={user}",
            f"--regid={user}",
            "--init-groups",
            "env",
            "--ignore-environment",
        ]
        path = f"{sys.base_prefix}/bin:/usr/bin:/usr/sbin"
        return [*command, f"HOME=/home/{user}", f"USER={user}", f"PATH={path}", "sh", "-ec", f"cd; {script}"]

    def attempt(self, script, user="root", *, jailed=False):
        return subprocess.run(self._command(script, user, jailed), capture_output=True, text=True)

    def run(self, script, user="root", **how):
        done = self.attempt(script, user, **how)
        assert done.returncode == 0, done.stderr
        return done

    def serve(self, script, ready):
        """Start a server, which ends with the machine, and wait until the script `ready` succeeds."""
        self.run(f"({script}) < /dev/null >> /tmp/servers.log 2>&1 &")
        deadline = time.monotonic() + 120
        while self.attempt(ready).returncode:
            assert time.monotonic() < deadline, (self.root / "tmp/servers.log").read_text()
            time.sleep(0.1)


def _lay_out(root):
    for name in ("dev", "etc/nix", "home/root", "jail", "old", "proc", "run/sshd", "tmp", "var/empty"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "home" / USER).mkdir()
    users = {"root": 0, USER: 1000, "sshd": 900, "nixbld1": 901, "nixbld2": 901}
    passwd = [
        f"{name}:*:{gid + (name == 'nixbld2')}:{gid}::/home/{name}:/bin/sh\n" for name, gid in users.items()
    ]
    (root / "etc/passwd").write_text("".join(passwd))
    (root / "etc/group").write_text(
        f"root:x:0:\n{USER}:x:1000:\nnixbld:x:901:nixbld1,nixbld2\nnix-users:x:902:\n"
    )
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    shutil.copy("/etc/ld.so.cache", root / "etc")
    for name in _SHARED:
        if Path("/", name).is_symlink():
            (root / name).symlink_to(Path("/", name).readlink())


@contextlib.contextmanager
def machine(root, folders=(), network_of=None):
    """`folders` are lent read-only, each as a pair of its place here and its place there."""
    _lay_out(root)
    own = [f"/{name}" for name in _SHARED if Path("/", name).is_dir() and not Path("/", name).is_symlink()]
    lent = [*((path, path) for path in (*own, sys.base_prefix)), *folders]
    network = (
        ["nsenter", f"--net=/proc/{network_of.holder.pid}/ns/net"] if network_of else ["unshare", "--net"]
    )
    command = [*network, "unshare", "--mount", "--propagation=private", "--pid", "--fork", "--kill-child"]
    command += ["sh", "-c", _START, "-", root, *(path for pair in lent for path in pair)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "ready\n"
        made = Machine(root, holder)
        made.run(f'python3 -c "{_LOOPBACK_UP}"')
        yield made
    shutil.rmtree(root)  # its mounts were never visible here
