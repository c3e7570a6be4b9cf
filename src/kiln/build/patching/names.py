"""File names as git and diff write them. Standard library only, because derivations run it."""

import codecs
import os
import re
from datetime import datetime

_QUOTED = rb'"(?:[^"\\]|\\.)*"'


def unquote(text: bytes) -> str:
    if re.fullmatch(_QUOTED, text):
        text = codecs.decode(text[1:-1], "unicode_escape").encode("latin-1")
    return text.decode(errors="surrogateescape")


def quote(name: str) -> bytes:
    text = os.fsencode(name)
    escaped = re.sub(rb'[^!-~]|["\\]', lambda match: b"\\%03o" % match[0][0], text)
    return text if escaped == text else b'"%s"' % escaped.replace(b"\\040", b" ")


def of_git_line(line: bytes) -> tuple[str, str] | None:
    """The two names after `diff --git`. Those of a rename may be ambiguous, and are stated again below it."""
    text = line.removeprefix(b"diff --git ").rstrip(b"\n")
    if match := re.fullmatch(rb"(%s) (.+)" % _QUOTED, text) or re.fullmatch(rb"(.+) (%s)" % _QUOTED, text):
        return unquote(match[1]), unquote(match[2])
    middle = len(text) // 2
    return (
        (unquote(text[:middle]), unquote(text[middle + 1 :])) if text[middle : middle + 1] == b" " else None
    )


def of_file_line(line: bytes) -> tuple[str, bool]:
    """The name after `---` or `+++`, and whether it is dated 1970, as `diff -N` dates an absent file."""
    name, _, date = line[4:].rstrip(b"\n").partition(b"\t")
    try:
        moment = datetime.strptime(re.sub(rb"\.0+ ", b" ", date).decode(), "%Y-%m-%d %H:%M:%S %z")
    except ValueError:
        return unquote(name if b"\t" in line else name.strip()), False
    return unquote(name), moment.timestamp() == 0
