"""The image's operating system: conda-forge packages installed at /usr, over their glibc."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from kiln.build.pins import prefix
from kiln.errors import KilnError

_SYSROOT = "usr/x86_64-conda-linux-gnu/sysroot"

# Copied out of the compiler's sysroot, to where glibc itself looks.
_GLIBC = {
    "lib64": "usr/lib64",
    "usr/lib64/gconv": "usr/lib64/gconv",
    "usr/lib64/locale/C.utf8": "usr/lib/locale/C.utf8",
    "sbin/ldconfig": "usr/sbin/ldconfig",
    **{f"usr/bin/{name}": f"usr/bin/{name}" for name in ("getconf", "getent", "iconv", "ldd", "locale")},
}

_UNWANTED = (
    "usr/CACHEDIR.TAG",
    "usr/__clobbers__",  # a second `kill`
    "usr/include/iconv.h",  # libiconv's, which would hide glibc's from the compiler
    "usr/conda-meta",  # names the build's own folders
    "usr/man",
    *(f"usr/share/{name}" for name in ("doc", "info", "locale", "man")),
    f"{_SYSROOT}/usr/lib64/locale",
    f"{_SYSROOT}/usr/share/locale",
)

# pip asks for these and never imports them. The wheels bring the versions that vLLM needs.
_LEFT_TO_WHEELS = ("packaging", "setuptools", "wheel")

_LINKS = {
    **{name: f"usr/{name}" for name in ("bin", "lib", "lib64", "sbin")},
    "usr/bin/sh": "bash",
    "usr/bin/awk": "gawk",
    "var/lock": "../run/lock",
    "var/run": "../run",
    "etc/localtime": "../usr/share/zoneinfo/UTC",
    "etc/ssl/cert.pem": "../../usr/ssl/cacert.pem",
    "etc/ssl/certs/ca-certificates.crt": "../../../usr/ssl/cacert.pem",
}

# The first three are where GKE, NVIDIA's container toolkit and CDI put the host's driver.
_LIBRARY_FOLDERS = (
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/cuda/lib64",
)

# Names and numbers that IANA assigns. Python's `socket` and RPC libraries look them up.
_PROTOCOLS = {"ip": 0, "icmp": 1, "igmp": 2, "tcp": 6, "udp": 17, "ipv6": 41, "ipv6-icmp": 58, "sctp": 132}
_SERVICES = {
    "ftp": 21,
    "ssh": 22,
    "smtp": 25,
    "domain": 53,
    "http": 80,
    "ntp": 123,
    "https": 443,
    "syslog": 514,
    "socks": 1080,
    "nfs": 2049,
    "redis": 6379,
    "http-alt": 8080,
}

_FILES = {
    "etc/protocols": "".join(f"{name} {number} {name.upper()}\n" for name, number in _PROTOCOLS.items()),
    "etc/services": "".join(
        f"{name} {port}/{protocol}\n" for name, port in _SERVICES.items() for protocol in ("tcp", "udp")
    ),
    "etc/shells": "/bin/sh\n/bin/bash\n",
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nvllm:x:1000:1000:vLLM:/cache:/bin/sh\n",
    "etc/group": "root:x:0:\nvllm:x:1000:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\nprotocols: files\nservices: files\n",
    "etc/os-release": 'ID=kiln\nNAME="kiln"\nPRETTY_NAME="kiln"\n',
    "etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf\n"
    + "".join(f"{each}\n" for each in _LIBRARY_FOLDERS),
}

_EMPTY = (
    "dev",
    "etc/ld.so.conf.d",
    "etc/ssl/certs",
    "home",
    "mnt",
    "opt",
    "proc",
    "root",
    "run/lock",
    "srv",
    "sys",
    "usr/local/bin",
    "var/cache/ldconfig",
    "var/log",
    "var/tmp",
)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _lay_out(root: Path) -> None:
    for source, target in _GLIBC.items():
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (root / _SYSROOT / source).is_dir() else shutil.copy)(
            root / _SYSROOT / source, root / target
        )
    for path in [*(root / name for name in _UNWANTED), *root.rglob("__pycache__")]:
        _remove(path)
    for name in _EMPTY:
        (root / name).mkdir(parents=True)
    for name, target in _LINKS.items():
        _remove(root / name)
        (root / name).symlink_to(target)
    for name, text in _FILES.items():
        (root / name).write_text(text)


def _cache_libraries(root: Path) -> None:
    done = subprocess.run([root / "usr/sbin/ldconfig", "-X", "-r", root], capture_output=True, text=True)
    if done.returncode:
        raise KilnError(f"ldconfig failed: {done.stderr}")
    _remove(root / "var/cache/ldconfig/aux-cache")  # holds inode numbers and times


def build(spec: dict[str, Any], out: Path) -> None:
    pins = {pin["file"]: pin for pin in spec["packages"] if pin["name"] not in _LEFT_TO_WHEELS}
    for file, pin in pins.items():
        shutil.copy(pin["path"], file)  # rattler parses the name, and a store path has a hash in front
    root = Path("root").absolute()
    records = prefix.install([Path(file).absolute() for file in pins], root / "usr", runs_at=Path("/usr"))
    _lay_out(root)
    _cache_libraries(root)
    shutil.copytree(root, out / "root", symlinks=True)
    packages = [
        {
            "kind": "conda",
            "name": record.name.normalized,
            "version": str(record.version),
            "license": record.license or "",
            "file": record.file_name,
            "sha256": pins[record.file_name]["sha256"],
        }
        for record in records
    ]
    (out / "packages.json").write_text(json.dumps(packages))
