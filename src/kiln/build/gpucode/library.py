"""One library's hashes: of the file, of its code for each architecture, and of each kernel."""

import hashlib
import io
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TypedDict

from kiln.build.gpucode import archive
from kiln.build.gpucode.elf import MAGIC, DamagedError, Elf
from kiln.build.gpucode.fatbin import Entry, fatbins
from kiln.errors import KilnError

HOPPER = "sm_90"

_KERNEL_SYMBOL = 0x10
_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")
# Instructions, then the constant banks that hold parameters and compiler-made constants.
_OWN_SECTIONS = (".text.", ".nv.constant0.", ".nv.constant2.")
# Initial values of __constant__ and __device__ variables, which any kernel of the cubin may read.
_SHARED_SECTIONS = (".nv.constant3", ".nv.global.init")


class Library(TypedDict):
    sha256: str
    cuda_major: int | None
    machine_code: dict[str, str]
    ptx: dict[str, str]
    kernels: dict[str, str]
    needs_ptx: dict[str, str]


def scan(source: Path | IO[bytes], arch: str = HOPPER) -> Library | None:
    """The library's hashes, with the kernels that a GPU of `arch` loads, or None if it holds no GPU code.

    Memory holds one cubin at a time.
    """
    if not (named := re.fullmatch(r"sm_(\d{2,3})", arch)):
        raise KilnError(f"{arch!r} is not a GPU architecture such as {HOPPER}")
    capability = int(named[1])
    if isinstance(source, Path):
        with source.open("rb") as file:
            try:
                return _scan(file, capability)
            except DamagedError as error:
                raise DamagedError(f"cannot read the GPU code in {source}: {error}") from error
    # A member of a streamed tar archive may claim that it can seek, and then fail to.
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(source, copy)
        try:
            return _scan(copy, capability)
        except DamagedError as error:
            raise DamagedError(f"cannot read a library's GPU code: {error}") from error


def hash_lines(lines: Iterable[str]) -> str:
    """Equal to `sort | sha256sum` in the C locale, so link order does not matter."""
    return hashlib.sha256("".join(f"{line}\n" for line in sorted(lines)).encode()).hexdigest()


def _scan(file: IO[bytes], capability: int) -> Library | None:
    file.seek(0)
    if (head := file.read(len(MAGIC))) != MAGIC:
        return _scan_archive(file, capability) if head.startswith(archive.MAGIC) else None
    elf = Elf(file)
    machine_code: dict[str, list[str]] = defaultdict(list)
    ptx: dict[str, list[str]] = defaultdict(list)
    kernels: dict[str, set[str]] = defaultdict(set)
    needs_ptx: dict[str, str] = {}
    for entries in fatbins(elf):
        loaded = _driver_choice(entries, capability)
        for entry in entries:
            code = entry.contents(elf)
            (ptx if entry.is_ptx else machine_code)[entry.arch].append(hashlib.sha256(code).hexdigest())
            if entry is loaded and entry.is_ptx:
                needs_ptx.update({name.decode(): entry.version for name in _PTX_KERNEL.findall(code)})
            elif entry is loaded:
                for name, digest in _kernel_hashes(code).items():
                    kernels[name].add(digest)
    if not machine_code and not ptx:
        return None
    runtime = re.search(rb"libcudart\.so\.(\d+)", elf.contents(".dynstr"))
    return Library(
        sha256=_file_hash(file),
        cuda_major=int(runtime[1]) if runtime else None,
        machine_code={arch: hash_lines(hashes) for arch, hashes in sorted(machine_code.items())},
        ptx={arch: hash_lines(hashes) for arch, hashes in sorted(ptx.items())},
        # Two source files may each hold their own copy of one template.
        kernels={name: hash_lines(h) if len(h) > 1 else min(h) for name, h in sorted(kernels.items())},
        needs_ptx=dict(sorted(needs_ptx.items())),
    )


def _scan_archive(file: IO[bytes], capability: int) -> Library:
    """Many variants of a precompiled kernel have one symbol, so each goes by its label."""
    files, kernels = [], {}
    for label, whole, cubin in archive.cubins(file):
        files.append(hashlib.sha256(whole).hexdigest())
        kernels[label] = hash_lines(_kernel_hashes(cubin).values())
    return Library(
        sha256=_file_hash(file),
        cuda_major=None,
        machine_code={f"sm_{capability}a": hash_lines(files)},
        ptx={},
        kernels=dict(sorted(kernels.items())),
        needs_ptx={},
    )


def _runs_on(entry: Entry, capability: int) -> bool:
    """10.0a runs on 10.0 alone, 10.0f and machine code on any 10.x, and plain PTX on all that is later."""
    if entry.suffix == "a":
        return entry.capability == capability
    same_family = entry.capability // 10 == capability // 10
    return entry.capability <= capability and (same_family or (entry.is_ptx and not entry.suffix))


def _driver_choice(entries: list[Entry], capability: int) -> Entry | None:
    """What the driver loads: the nearest machine code, or else the newest PTX that fits."""
    usable = [entry for entry in entries if _runs_on(entry, capability)]
    return max(usable, key=lambda entry: (not entry.is_ptx, entry.capability, entry.suffix), default=None)


def _kernel_hashes(cubin: bytes) -> dict[str, str]:
    """Line tables, symbol numbers and the compiler's notes are left out: they do not run."""
    elf = Elf(io.BytesIO(cubin))
    shared = [_part(name, elf.contents(name)) for name in _SHARED_SECTIONS]
    hashes = {}
    for name, other in elf.symbols():
        if other & _KERNEL_SYMBOL and f".text.{name}" in elf.sections:
            memory = elf.sections.get(f".nv.shared.{name}")
            own = [_part(prefix, elf.contents(prefix + name)) for prefix in _OWN_SECTIONS]
            hashes[name] = hash_lines([*own, *shared, f".nv.shared {memory.size if memory else 0}"])
    return hashes


def _part(label: str, data: bytes) -> str:
    return f"{label} {hashlib.sha256(data).hexdigest()}"


def _file_hash(file: IO[bytes]) -> str:
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()
