"""Bytecode that depends only on the source and its path."""

import importlib.util
import marshal
import warnings

_CHECKED_HASH = 0b11  # PEP 552. Python ignores the bytecode if a user mounts another source over the file.


def compiled(path: str, source: bytes) -> tuple[str, bytes] | None:
    """The path and contents of a source's .pyc, or None for a file that is not valid Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(source, f"/{path}", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # some wheels ship templates and Python 2 files
        return None
    header = (
        importlib.util.MAGIC_NUMBER + _CHECKED_HASH.to_bytes(4, "little") + importlib.util.source_hash(source)
    )
    return importlib.util.cache_from_source(path), header + marshal.dumps(code)
