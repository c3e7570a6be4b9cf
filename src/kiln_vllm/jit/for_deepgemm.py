"""DeepGEMM's kernels. It runs this program as its nvcc, and gets the image's cubin if there is one.

DeepGEMM's source for a kernel only instantiates a template of one of its headers. The header, the template's
arguments and nvcc's flags are the variant's parameters.
"""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm import strict
from kiln_vllm.jit import archive
from kiln_vllm.jit.kernel_list import Variant

HEADERS = "vllm/third_party/deep_gemm/include"

# DeepGEMM shows what its compiler prints only on failure, so this names a copy of the server's own stream.
_LOG = "KILN_DEEPGEMM_LOG"
_INSTANCE = re.compile(
    r"#include<(?P<header>[\w/.]+)>usingnamespacedeep_gemm;staticvoid\w+\(\)\{"
    r"autoptr=reinterpret_cast<void\*>\(&(?P<name>[\w:]+)<(?P<arguments>[\w:,<>-]*)>\);\};?"
)


def install() -> None:
    os.environ.setdefault("DG_JIT_NVCC_COMPILER", "/usr/bin/kiln-deepgemm-nvcc")
    os.set_inheritable(log := os.dup(2), True)
    os.environ[_LOG] = str(log)
    cache = os.environ.get("DG_JIT_CACHE_DIR")
    # DeepGEMM does not ask for what its cache holds, and a start without the switch may have filled that.
    if strict.is_on(os.environ) and cache and not cache.endswith("/strict"):
        os.environ["DG_JIT_CACHE_DIR"] = ":".join(f"{root}/strict" for root in cache.split(":"))


def describe(text: str, flags: Sequence[str]) -> Variant | None:
    """None for a source that does more than instantiate a template."""
    if not (found := _INSTANCE.fullmatch(re.sub(r"//.*|\s", "", text))):
        return None
    parameters = {"header": found["header"], "arguments": found["arguments"], "flags": " ".join(flags)}
    return Variant("deepgemm", f"deep_gemm::{found['name']}", parameters)


def source(variant: Variant) -> str:
    header, arguments = variant.parameters["header"], variant.parameters["arguments"]
    return f"#include <{header}>\nvoid *kernel() {{ return (void *)&{variant.name}<{arguments}>; }}\n"


def own_headers(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / "deep_gemm").rglob("*") if path.is_file())


def key(variant: Variant, folder: Path) -> str:
    texts = [path.read_bytes() for path in own_headers(folder)]
    return hashlib.sha256(b"\0".join([variant.text.encode(), *texts])).hexdigest()


def _after(words: list[str], flag: str) -> str:
    """Removes the flag and its value."""
    at = words.index(flag)
    del words[at]
    return words.pop(at)


def _from_image(words: list[str]) -> bool:
    """Whether the cubin that these words ask for is now written."""
    output, headers = Path(_after(words, "--output-file")), Path(_after(words, "--include-path"))
    [file] = [word for word in words if word.endswith(".cu")]
    variant = describe(Path(file).read_text(), [word for word in words if word != file])
    name = variant.name if variant else file
    archive.note(variant or name)
    if variant and (files := archive.take(key(variant, headers))):
        output.write_bytes(files[".cubin"])
        return True
    archive.refuse_if_strict("DeepGEMM", name)
    with suppress(KeyError, OSError), os.fdopen(int(os.environ[_LOG]), "w") as log, redirect_stderr(log):
        archive.announce("DeepGEMM", name)
    return False


def main() -> int:
    words = sys.argv[1:]
    try:
        if "--cubin" not in words or not _from_image(words.copy()):
            nvcc = f"{os.environ['CUDA_HOME']}/bin/nvcc"
            os.execv(nvcc, [nvcc, *words])
    except KilnError as error:
        print(f"kiln: {error}", file=sys.stderr)
        return error.status
    return 0
