"""The section table of a 64-bit little-endian ELF file: a host library or a cubin."""

import io
import struct
from dataclasses import dataclass
from typing import IO

from kiln.errors import KilnError

MAGIC = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_NOBITS = 8
_EXTENDED_INDEX = 0xFFFF


class DamagedError(KilnError):
    """The bytes are not the ELF file or GPU code that they claim to be."""


@dataclass(frozen=True)
class Section:
    offset: int
    size: int
    stored: bool


class Elf:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        if self.size < 64 or self.read(0, len(MAGIC)) != MAGIC:
            raise DamagedError("it is not a 64-bit little-endian ELF file")
        self.sections = self._sections()

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise DamagedError(f"it is cut short: {offset + size} bytes are needed and {self.size} are there")
        self._file.seek(offset)
        return self._file.read(size)

    def contents(self, name: str) -> bytes:
        section = self.sections.get(name)
        return self.read(section.offset, section.size) if section and section.stored else b""

    def symbols(self) -> list[tuple[str, int]]:
        """Each symbol's name and `st_other` byte."""
        names, table = self.contents(".strtab"), self.contents(".symtab")
        if len(table) % _SYMBOL.size:
            raise DamagedError("its symbol table ends in the middle of a symbol")
        return [(_string(names, row[0]), row[2]) for row in _SYMBOL.iter_unpack(table)]

    def _sections(self) -> dict[str, Section]:
        start, count, names_index = struct.unpack("<Q12xHH", self.read(40, 24))
        if not start:
            return {}
        # Counts too large for the file header are kept in the first row of the table.
        first = _SECTION.unpack(self.read(start, _SECTION.size))
        count = count or first[5]
        names_index = first[6] if names_index == _EXTENDED_INDEX else names_index
        rows = list(_SECTION.iter_unpack(self.read(start, count * _SECTION.size)))
        if names_index >= len(rows):
            raise DamagedError("its section names are missing")
        names = self.read(*rows[names_index][4:6])
        return {_string(names, row[0]): Section(row[4], row[5], row[1] != _NOBITS) for row in rows}


def _string(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset)
    if end < 0:
        raise DamagedError("a name lies outside its string table")
    return table[offset:end].decode(errors="backslashreplace")
