"""Write a series as the mails of `git format-patch`, one commit for each patch."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kiln.build.patching.apply import apply_series
from kiln.build.patching.model import Changed, is_compiled, over
from kiln.build.patching.names import quote
from kiln.build.patching.parse import read
from kiln.build.patching.pinned import Pinned
from kiln.errors import KilnError
from kiln.system import files, programs
from kiln.system.progress import say

_TRAILER = "Kiln-Patch"
# `git am` ends a message at such a line, and a patch's reader takes it for the start of a diff.
_LIKE_A_DIFF = re.compile(r"^(---|\+\+\+ |@@|diff |Index: |From |Only in |Binary files )", re.MULTILINE)
_NOBODY = b"kiln <kiln@invalid> 0 +0000"


def origin(body: str) -> tuple[str, str] | None:
    """The file name and the header of the patch that a commit with this message was exported from."""
    if not (found := re.search(rf"^{_TRAILER}: (\w[\w.-]*\.patch)$", body, re.MULTILINE | re.ASCII)):
        return None
    return found[1], _as_prose(body[: found.start()])


def _as_prose(text: str) -> str:
    return _LIKE_A_DIFF.sub(r"    \1", text.strip())


def _message(patch: Path) -> bytes:
    header = _as_prose(read(patch).header.decode(errors="surrogateescape"))
    # An imported patch has its commit's subject as a paragraph of one line.
    imported = re.match(r"Why: (.+)\n\n(    |Drop when: upstream has it, or the fork)", header)
    subject = imported[1] if imported else patch.stem.replace("-", " ")
    return f"{subject}\n\n{header}\n\n{_TRAILER}: {patch.name}\n".encode(errors="surrogateescape")


def _commit(author: bytes, message: bytes, changed: Changed) -> Iterator[bytes]:
    """In the language of `git fast-import`."""
    yield b"commit refs/heads/series\ncommitter %s\ndata %d\n%s\n" % (author, len(message), message)
    for path, file in sorted(changed.items(), key=lambda item: item[1] is not None):
        if file is None:
            yield b"D %s\n" % quote(path)
        else:
            place = b"%s inline %s" % (file.mode.encode(), quote(path))
            yield b"M %s\ndata %d\n%s\n" % (place, len(file.data), file.data)


def _steps(series: Sequence[Path], pinned: Pinned) -> Iterator[Changed]:
    so_far: Changed = {}
    for patch in series:
        step = apply_series([(patch.name, patch.read_bytes())], over(so_far, pinned.read))
        for top in sorted({path.partition("/")[0] for path in step if not is_compiled(path)} - {"vllm"}):
            say(f"{patch.name} changes {top}, so in vLLM's repository give `git am` --exclude='{top}/*'")
        so_far |= step
        yield step


def export(series: Sequence[Path], pinned: Pinned, folder: Path) -> list[Path]:
    """The commits apply in order to the pinned source. Their author is git's user, if it has one."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise KilnError(f"{folder} exists and is not an empty folder; name another with -o")
    steps = list(_steps(series, pinned))
    user = programs.run(["git", "var", "GIT_AUTHOR_IDENT"], timeout=None)
    author = user.stdout.strip() if user.ok else _NOBODY
    upstream: Changed = {path: file for step in steps for path in step if (file := pinned.read(path))}
    stream = [*_commit(author, b"upstream", upstream)]
    for patch, step in zip(series, steps, strict=True):
        stream += _commit(author, _message(patch), step)

    # A user's settings, such as diff.noprefix or a hook's GIT_DIR, would change what is written, or where.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    with files.scratch() as scratch, files.new_folder(folder) as partial:
        mails = ["format-patch", "--binary", "--no-signature", f"--output-directory={partial}"]
        for words, given in (
            (["init", "--bare"], b""),
            (["fast-import", "--quiet"], b"".join(stream)),
            ([*mails, f"series~{len(series)}..series"], b""),
        ):
            done = programs.run(["git", *words], cwd=scratch, env=env, stdin=given, timeout=None)
            done.require("cannot write the commits")
    return sorted(folder.iterdir())
