"""What a block's values depend on besides its tokens: the image, the weights, the flags and the variables."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.flags import Flags
from kiln_vllm.environment import cache_environment

# Every other flag counts, so that one which a later vLLM adds can only cost a miss.
_IDLE_FLAGS = re.compile(
    r"host|port|uds|api-key|served-model-name|shutdown-timeout|kv-offloading-size|ssl-.*|(.*-)?log(ging)?(-.*)?"
)
# How the variables begin that the image's programs and libraries read.
_READ = re.compile(
    r"VLLM_|KILN_|_*(PY)?TORCH|TRITON|INDUCTOR|CU|NV|NCCL_|FLASH|FA\d?_|DG_|DEEP_?GEMM|HUMMING|QUACK|TILELANG|TL_"
    r"|TVM_|TRTLLM|MARLIN|HF_|TRANSFORMERS|SAFETENSORS|LD_|PYTHON"
)
# These differ between two starts of one release, or are secret. Kubernetes adds those of the services.
_IDLE_VARIABLES = re.compile(
    r"KILN_(DIGEST|HOLD|FEATURE_REPORTS|HOST_CACHE.*|HISTORY_.*)|VLLM_(API_KEY|LOGGING_.*|HOST_IP)|HF_TOKEN"
    r"|(NVIDIA|CUDA)_VISIBLE_DEVICES|.*_SERVICE_HOST|.*_PORT(_.*)?"
)
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_MOST_FILES = 20_000


def of_settings(image_id: str, asked: Flags, environ: Mapping[str, str]) -> str:
    flags = {name: value for name, value in asked.values.items() if not _IDLE_FLAGS.fullmatch(name)}
    read = set(filter(_READ.match, environ)) - cache_environment(image_id).keys()
    variables = {name: environ[name] for name in read if not _IDLE_VARIABLES.fullmatch(name)}
    return hashlib.sha256(json.dumps([image_id, flags, variables], sort_keys=True).encode()).hexdigest()


def outside_code(environ: Mapping[str, str], mounts: Path = Path("/proc/self/mounts")) -> list[str]:
    """Where Python finds code that the image's identity does not cover."""
    points = (line.split()[1] for line in mounts.read_text(errors="replace").splitlines())
    mounted = sorted({point for point in points if re.match(r"/usr/lib/python[\d.]+(/|$)", point)})
    return [*filter(None, environ.get("PYTHONPATH", "").split(":")), *mounted]


def of_files(model: str, code: Sequence[str]) -> str:
    """It changes with any file of the model or the code, and reads a few kB of each.

    The kernel sets a file's ctime at each write, and no copy can keep it. The samples are for file systems
    whose times are made up.
    """
    digest = hashlib.sha256()
    for top in (model, *code):
        for path in _files(Path(top)):
            if top == model or path.suffix in (".py", ".so"):
                found = path.stat()
                times = found.st_mtime_ns, found.st_ctime_ns
                digest.update(repr((str(path.relative_to(top)), found.st_size, times)).encode())
                digest.update(_samples(path, found.st_size))
    return digest.hexdigest()


def _files(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    seen = 0
    for folder, folders, names in os.walk(top, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        if (seen := seen + 1 + len(names)) > _MOST_FILES:
            raise KilnError(f"{top} holds over {_MOST_FILES:,} files")
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if os.access(path, os.R_OK) and path.is_file())


def _samples(path: Path, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        places = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in places)
