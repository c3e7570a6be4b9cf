"""The node as a Kubernetes cluster: the real control plane, scheduler, kubelet and containerd.

Its GPUs are a number in the node's status, which the scheduler and the kubelet count as they would real ones.
"""

import io
import json
import struct
import subprocess
import tarfile
from contextlib import contextmanager

from kiln.build import places
from kiln.build.setup import apt, tools
from tests.host.deploy import node as nodes
from tests.host.deploy.kubernetes import api_server
from tests.host.deploy.node import machine, wait_for
from tests.support import oci
from tests.support.commands import kiln

NAMESPACE, ADDRESS = "glm", "198.51.100.1"
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
_BOOT = """
for setting in vm/overcommit_memory kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes vm/panic_on_oom
do  # The kubelet insists on setting these, so it is given copies.
    copy=$(mktemp -p /run); cat /proc/sys/$setting > $copy; mount --bind $copy /proc/sys/$setting
done
mount --make-rshared /
ip address add {address}/32 dev lo
export PATH={debian}/usr/bin:{programs}:$PATH
containerd --config {folder}/containerd.toml > {folder}/containerd.log 2>&1 &
own="--kubeconfig={folder}/kubeconfig"
kube-controller-manager $own --secure-port=0 --leader-elect=false > {folder}/controllers.log 2>&1 \
    --controllers=deployment,replicaset,persistentvolume-binder,endpointslice,garbagecollector \
    --flex-volume-plugin-dir=/run/plugins &
kube-scheduler $own --secure-port=0 --leader-elect=false > {folder}/scheduler.log 2>&1 &
if {services}; then
    ip route add 192.0.2.0/24 dev lo
    kube-proxy $own --hostname-override=localhost --conntrack-max-per-core=0 \
        --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0 \
        --iptables-localhost-nodeports=false --healthz-bind-address=127.0.0.1 > {folder}/kube-proxy.log 2>&1 &
fi
touch /run/booted
until [ -e /run/containerd/containerd.sock ]; do sleep 0.1; done
kubelet $own --config={folder}/kubelet.json --hostname-override=localhost --node-ip={address} \
    --node-labels=gpu=h200 > {folder}/kubelet.log 2>&1 &
wait
"""
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{debian}/usr/lib/cni", conf_dir = "{folder}/cni" }}
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.base_runtime_spec = "{folder}/base.json"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "featureGates": {"KubeletInUserNamespace": True},  # it then bears limits that it may not raise
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/run/plugins",
    "nodeStatusUpdateFrequency": "2s",
}


def programs():
    """Fetch them while there is a network. Debian's packages are only unpacked, so no service starts."""
    debian = places.cache() / "tools/containerd"
    if not debian.exists():
        apt.unpack(
            "containerd containernetworking-plugins", debian, elsewhere="the tests need Debian's containerd"
        )
    nodes.programs()
    for name in ("etcd", "kubectl"):
        tools.find(name)
    return debian, tools.installed("kube-apiserver").parent


def _pause_image(node):
    """An image for pods' sandboxes, whose one program is `for (;;) pause();` with no library."""
    code = bytes.fromhex("b8 22000000 0f05 ebf7")
    header = struct.pack(
        "<4s4B8xHHIQQQIHHH6x", b"\x7fELF", 2, 1, 1, 0, 2, 62, 1, 0x400078, 64, 0, 0, 64, 56, 1
    )
    program = header + struct.pack("<IIQQQQQQ", 1, 5, 0, 0x400000, 0, 129, 129, 4096) + code
    member, layer = tarfile.TarInfo("usr/bin/vllm"), io.BytesIO()
    member.size, member.mode = len(program), 0o755
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(program))
    layout = node.folder / "layouts/pause"
    oci.put_index(layout, oci.put_image(layout, [layer.getvalue()], "gzip")[0])
    return kiln("push", layout, f"{node.registry.host}/pause").last_line


def _base_spec(node):
    """Gives each container of the class `nvidia` the programs that the small images borrow."""
    kinds = {"/proc": "proc", "/dev": "tmpfs", "/dev/pts": "devpts"}
    mounts = [{"destination": place, "type": kind, "source": kind} for place, kind in kinds.items()]
    for source, target, _ in (volume.split(":") for volume in node.volumes):
        mounts.append({"destination": target, "type": "bind", "source": source, "options": ["rbind", "ro"]})
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")]
    process = {"cwd": "/", "user": {"uid": 0, "gid": 0}, "capabilities": {}}
    return {
        "ociVersion": "1.0.2",
        "process": process,
        "root": {"path": "rootfs"},
        "mounts": mounts,
        "linux": {"namespaces": namespaces, "resources": {}},
    }


class Cluster:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder

    def kubectl(self, *words, given=None, check=True):
        command = ["kubectl", "-n", NAMESPACE, *map(str, words)]
        done = subprocess.run(command, input=given, capture_output=True, text=True)
        assert not check or (done.returncode, done.stderr) == (0, "")  # Pod Security warns on stderr
        return done.stdout

    def create(self, kind, name, version="v1", **rest):
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": name}}
        self.kubectl("create", "-f-", given=json.dumps(document | rest))

    def pods(self, role="vllm"):
        found = json.loads(self.kubectl("get", "pods", f"-lapp.kubernetes.io/name={role}", "-ojson"))["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


@contextmanager
def _logs_shown(folder):
    """pytest shows them if the test fails."""
    try:
        yield
    finally:
        for name in ("boot", "containerd", "scheduler", "kubelet", "kube-proxy"):
            if (log := folder / f"{name}.log").exists():
                print(log.name, *(line[:250] for line in log.read_text().splitlines()[-6:]), sep="\n")


@contextmanager
def cluster(node, gpus, services=False):
    """It has the namespace `glm` at the `restricted` level, with the node's model in the claim `weights`.

    With `services`, kube-proxy routes their addresses, in the firewall of the test's own network.
    """
    folder, (debian, kubernetes) = node.folder / "cluster", programs()
    (folder / "cni").mkdir(parents=True)
    names = {"folder": folder, "debian": debian, "programs": kubernetes, "address": ADDRESS}
    names["services"] = str(services).lower()
    addresses = {"type": "host-local", "subnet": "203.0.113.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"type": "ptp", "ipam": addresses}
    for name, text in {
        "containerd.toml": _CONTAINERD.format(pause=_pause_image(node), **names),
        "kubelet.json": json.dumps(_KUBELET),
        "base.json": json.dumps(_base_spec(node)),
        "cni/pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [network]}),
    }.items():
        (folder / name).write_text(text)
    made = Cluster(node, folder)
    with _logs_shown(folder), api_server(folder), machine.booted(_BOOT.format(**names), folder / "boot.log"):
        made.create("Namespace", NAMESPACE, metadata={"name": NAMESPACE, "labels": RESTRICTED})
        made.create("RuntimeClass", "nvidia", "node.k8s.io/v1", handler="nvidia")
        size, access = {"storage": "1Gi"}, {"accessModes": ["ReadOnlyMany"]}
        made.create(
            "PersistentVolume",
            "weights",
            spec=access | {"capacity": size, "hostPath": {"path": str(node.model)}},
        )
        made.create("PersistentVolumeClaim", "weights", spec=access | {"resources": {"requests": size}})
        wait_for(lambda: " Ready" in made.kubectl("get", "nodes", check=False), 40, pause=1)
        status = {"status": {key: {"nvidia.com/gpu": str(gpus)} for key in ("capacity", "allocatable")}}
        made.kubectl(
            "patch", "node", "localhost", "--subresource=status", "--type=merge", "-p", json.dumps(status)
        )
        yield made
