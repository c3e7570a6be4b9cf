"""The node as a site's GPU host: systemd is its process 1, and podman finds its GPUs in a CDI spec."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.host.deploy.node import finish, machine, wait_for

# None of this machine's own units, generators or settings are visible.
_BOOT = """
mount -t tmpfs tmpfs /lib/systemd/system
mount -t tmpfs tmpfs /lib/systemd/system-generators
mount --bind {folder}/etc-systemd /etc/systemd
if [ -e /etc/machine-id ]; then mount --bind {folder}/machine-id /etc/machine-id; fi
for folder in {folder}/run {folder}/libpod; do mkdir -p $folder; mount -t tmpfs tmpfs $folder; done
for unit in default sysinit basic shutdown; do echo "[Unit]" > /lib/systemd/system/$unit.target; done
mkdir /run/cdi; cp {folder}/cdi.json /run/cdi; touch /run/booted
units=/etc/systemd/system:/run/systemd/transient:/lib/systemd/system
exec env -i container=kiln-test SYSTEMD_UNIT_PATH=$units /lib/systemd/systemd --log-target=null
"""
# What `nvidia-ctk cdi generate` adds to every container.
NVIDIAS = {"NVIDIA_VISIBLE_DEVICES": "void", "NVIDIA_CTK_LIBCUDA_DIR": "/usr/lib/x86_64-linux-gnu"}


class GpuHost:
    def __init__(self, node, variables, mounts):
        self.node, self._power = node, ExitStack()
        (node.folder / "bin/systemctl").unlink()
        (node.folder / "etc-systemd/system").mkdir(parents=True)
        (node.folder / "machine-id").write_text("5" * 32 + "\n")
        edits = {
            "env": [f"{name}={value}" for name, value in (NVIDIAS | variables).items()],
            "mounts": [
                {"hostPath": str(source), "containerPath": target, "options": ["ro", "bind"]}
                for source, target in mounts.items()
            ],
        }
        devices = [{"name": str(n), "containerEdits": {"env": [f"HAS_GPU_{n}=1"]}} for n in range(4)]
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits}
        (node.folder / "cdi.json").write_text(json.dumps(spec))

    def reboot(self):
        self.power_off()
        folder = self.node.folder
        self.node.inside = self._power.enter_context(
            machine.booted(_BOOT.format(folder=folder), folder / "boot.log")
        )
        wait_for(lambda: self.run("systemctl", "show-environment").returncode == 0, 30)

    def power_off(self):
        self.node.inside = []
        self._power.close()

    def run(self, *command):
        environment = os.environ | self.node.environment
        return subprocess.run([*self.node.inside, *command], env=environment, capture_output=True, text=True)

    def kiln(self, *words, status=0, **variables):
        """All that the command prints."""
        code, said = finish(self.node.launch(*words, **variables))
        print(said)
        assert code == status
        return said

    def started_units(self):
        """Wait until systemd has started all that it starts at boot."""
        self.run("systemctl", "is-system-running", "--wait")


@contextmanager
def gpu_host(node, variables=None, mounts=None):
    machine.require_root()
    host = GpuHost(node, variables or {}, mounts or {})
    try:
        host.reboot()
        yield host
    finally:
        node.podman("rm", "--all", "--force", "--time=0", check=False)
        host.power_off()
