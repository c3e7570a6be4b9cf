"""Fat binaries: nvcc's container for one source file's code, built for several architectures.

NVIDIA does not document the layout, so a test compares what is read here with cuobjdump's answer.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import zstandard

from kiln.build.gpucode.elf import DamagedError, Elf

_MAGIC = 0xBA55ED50
_HEADER = struct.Struct("<I2xHQ")
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD = 0x2000, 0x8000
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
# The largest entry in vLLM is 62 MiB. The bound keeps a false size from exhausting memory.
_LARGEST = 256 << 20


@dataclass(frozen=True)
class Entry:
    is_ptx: bool
    capability: int
    suffix: str
    version: str
    flags: int
    offset: int
    stored_size: int
    size: int

    @property
    def arch(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.capability}{self.suffix}"

    def contents(self, elf: Elf) -> bytes:
        if max(self.size, self.stored_size) > _LARGEST:
            raise DamagedError(f"its {self.arch} code claims to be larger than {_LARGEST >> 20} MiB")
        data = elf.read(self.offset, self.stored_size)
        if self.flags & _LZ4:
            raise DamagedError("its GPU code is packed with LZ4; compile it without --compress-mode=speed")
        if self.flags & _ZSTD:
            try:
                data = zstandard.ZstdDecompressor().stream_reader(data).read(self.size + 1)
            except zstandard.ZstdError as error:
                raise DamagedError(f"its {self.arch} code does not decompress: {error}") from error
            if len(data) != self.size:
                raise DamagedError(f"its {self.arch} code is not of the size that its header states")
        return data.rstrip(b"\0") if self.is_ptx else data


def fatbins(elf: Elf) -> Iterator[list[Entry]]:
    section = elf.sections.get(".nv_fatbin")
    offset, end = (section.offset, section.offset + section.size) if section else (0, 0)
    while offset + _HEADER.size <= end:
        magic, header_size, size = _HEADER.unpack(elf.read(offset, _HEADER.size))
        if magic == 0:  # padding between the linker's input sections
            offset += 8
            continue
        start = offset + header_size
        if magic != _MAGIC or header_size < _HEADER.size or start + size > end:
            raise DamagedError(f"there is no whole fat binary at byte {offset}")
        offset = start + size
        yield list(_entries(elf, start, offset))


def _entries(elf: Elf, offset: int, end: int) -> Iterator[Entry]:
    while offset < end:
        row = _ENTRY.unpack(elf.read(offset, _ENTRY.size))
        kind, header_size, padded, packed, minor, major, capability, flags, unpacked = row
        start = offset + header_size
        if header_size < _ENTRY.size or start + padded > end or packed > padded:
            raise DamagedError(f"there is no whole fat binary entry at byte {offset}")
        offset = start + padded
        # The other kinds are inputs to NVIDIA's linker, which the driver never loads.
        if kind in (_PTX, _CUBIN):
            suffix = "".join(letter for bit, letter in _SUFFIXES.items() if flags & bit)
            sizes = (packed, unpacked) if flags & (_LZ4 | _ZSTD) else (padded, padded)
            yield Entry(kind == _PTX, capability, suffix, f"{major}.{minor}", flags, start, *sizes)
