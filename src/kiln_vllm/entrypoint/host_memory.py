"""How much memory the host has, and how much of it this container may take."""

import re
import resource
from contextlib import suppress
from pathlib import Path


def host_bytes(field: str, root: Path = Path("/")) -> int:
    """`field` is one of /proc/meminfo's."""
    return int(re.findall(rf"(?m)^{field}: +(\d+)", (root / "proc/meminfo").read_text())[0]) << 10


def limit_bytes(root: Path = Path("/")) -> int | None:
    """The least limit on this process's cgroup and those above it, or on the size of a file in memory."""
    file_size, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    found = [] if file_size == resource.RLIM_INFINITY else [file_size]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        is_v1 = "memory" in controllers.split(",")
        if controllers and not is_v1:
            continue
        # A container may be told its group's whole path, and yet see that group at the top of the mount.
        for each in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / "sys/fs/cgroup" / ("memory" if is_v1 else "") / each
            texts = [_text(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
            texts += re.findall(r"hierarchical_memory_limit (\d+)", _text(folder / "memory.stat"))
            found += [int(text) for text in texts if text.strip().isdecimal()]
    return min((each for each in found if each < host_bytes("MemTotal", root)), default=None)


def room_bytes() -> int:
    """What this container could take now, the page cache included."""
    available = host_bytes("MemAvailable")
    return min(available, limit_bytes() or available)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
