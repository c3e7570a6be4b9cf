"""Read what git and `diff -u` write. Standard library only, because derivations run it."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from kiln.build.patching import binary, names
from kiln.build.patching.model import Binary, Commit, FileChange, Hunk, Patch, PatchError, split_lines
from kiln.system import textfile

HUNK_LINE = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_MAIL = re.compile(rb"From [0-9a-f]{40,64} ")
_GIT_FACT = re.compile(
    rb"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:\w*similarity )?index) (.+)"
)
_GIT_LINE = re.compile(rb"diff --git |" + _GIT_FACT.pattern)
# diff reports these changes and leaves them out, so skipping them like other text would lose them.
_LEFT_OUT = re.compile(
    rb"Only in .+: .|(Binary files|Files|Symbolic links) .+ and .+ differ$|File .+ is a .+ while file "
    rb"|Common subdirectories: "
)


def parse(name: str, data: bytes) -> Patch:
    """Parse one patch file, which may hold several commits. `name` is used in messages."""
    reader = _Reader(name, normalise(data, name))
    try:
        return reader.patch()
    except UnicodeError:
        raise reader.error("a file's name here is not quoted as git quotes one") from None


def read(path: Path) -> Patch:
    return parse(path.name, textfile.read_bytes(path))


def normalise(data: bytes, name: str) -> bytes:
    """Undo what an editor or a Windows checkout does to a whole file."""
    # A hunk keeps its file's bytes, which need not be UTF-8.
    data = textfile.to_text(data, name, "surrogateescape").encode(errors="surrogateescape")
    if re.search(rb"^(\+\+\+|diff --git) .*\r$", data, re.MULTILINE):
        data = data.replace(b"\r\n", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


class _Reader:
    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self.lines = split_lines(data)
        self.at = 0

    def peek(self, ahead: int = 0) -> bytes:
        return self.lines[self.at + ahead] if self.at + ahead < len(self.lines) else b""

    def take(self) -> bytes:
        self.at += 1
        return self.peek(-1)

    def error(self, problem: str) -> PatchError:
        return PatchError(f"{self.name}, line {min(self.at + 1, len(self.lines))}: {problem}")

    def at_file_lines(self, ahead: int = 0) -> bool:
        return self.peek(ahead).startswith(b"--- ") and self.peek(ahead + 1).startswith(b"+++ ")

    def at_git_file(self) -> bool:
        follows = _GIT_FACT.match(self.peek(1)) or self.at_file_lines(1)
        return self.peek().startswith(b"diff --git ") and bool(follows)

    def at_signature(self) -> bool:
        # An editor may have stripped its space, and then it could be a hunk's line too.
        return self.peek() == b"-- \n" or (self.peek() == b"--\n" and self.peek(1)[:1].isalnum())

    def patch(self) -> Patch:
        for number, line in enumerate(self.lines):
            spaced = line.replace("\N{NO-BREAK SPACE}".encode(), b" ")
            if _GIT_LINE.match(spaced) and not _GIT_LINE.match(line):
                self.at = number
                raise self.error("this line has a no-break space; save the raw patch, and not a page's copy")
        commits = []
        while self.peek():
            header = self.prose()
            if files := self.files():
                commits.append(Commit(header, files))
        if not commits:
            raise PatchError(f"{self.name}: holds no unified diff (no '--- a/FILE' and '+++ b/FILE' lines)")
        return Patch(self.name, tuple(commits))

    def prose(self) -> bytes:
        """Read up to the next diff: a header, or one mail's signature and the next one's message."""
        start, is_mail = self.at, False
        while self.peek() and not self.at_git_file():
            if _MAIL.match(self.peek()):
                start, is_mail = self.at, True
            # A commit's message may quote a diff. The commit's own is always in git's form.
            elif self.at_file_lines(self.peek().startswith(b"diff -")) and not (
                is_mail and self.git_follows()
            ):
                break
            elif start and not is_mail and HUNK_LINE.match(self.peek()):
                raise self.error("this hunk belongs to no file; the counts in the @@ line above are wrong")
            self.at += 1
        if self.at > start and not self.at_git_file() and _LEFT_OUT.match(self.peek(-1)):
            self.at -= 1
        return b"".join(self.lines[start : self.at])

    def git_follows(self) -> bool:
        return any(line.startswith(b"diff --git ") for line in self.lines[self.at :])

    def files(self) -> tuple[FileChange, ...]:
        files: list[FileChange] = []
        while (line := self.peek()) and not self.at_signature() and not _MAIL.match(line):
            if self.at_git_file():
                files.append(self.git_file())
            elif self.at_file_lines():
                files.append(self.text_file())
            elif _LEFT_OUT.match(line):
                said = line.decode(errors="replace").strip()
                raise self.error(f"diff left out a change ({said!r}); use `git diff --no-index --binary`")
            elif line.startswith((b"diff --cc ", b"diff --combined ")):
                raise self.error("this is a merge's diff, which cannot be applied; use `git diff BASE HEAD`")
            elif _GIT_LINE.match(line):
                raise self.error(
                    "this line belongs to no file's diff; is the patch cut short, or a line lost?"
                )
            elif line.strip() and line.startswith((b"+", b"-", b" ", b"@@")):
                raise self.error("this line is outside any hunk; the counts in the @@ line above are wrong")
            else:
                self.at += 1
        return tuple(files)

    def path(self, name: str, prefixes: int = 1) -> str:
        parts = PurePosixPath(name).parts[prefixes:]
        reserved = any(part in ("..", ".git") or part.startswith(".wh.") for part in parts)
        if not parts or reserved or name.startswith("/") or "\0" in name:
            raise self.error(f"{name!r} is not a path inside site-packages, such as b/vllm/envs.py")
        return "/".join(parts)

    def git_file(self) -> FileChange:
        both = names.of_git_line(self.take())
        facts: dict[str, str] = {}
        while match := _GIT_FACT.match(self.peek()):
            facts[match[1].decode()] = names.unquote(match[2])
            self.at += 1
        mode = facts.get("new mode") or facts.get("new file mode")
        source: str | None
        if kind := next((kind for kind in ("rename", "copy") if f"{kind} to" in facts), None):
            source, path = (self.path(facts.get(f"{kind} {end}", ""), 0) for end in ("from", "to"))
            change = FileChange(path, source, mode=mode, drops_source=kind == "rename")
            if self.at_file_lines():
                self.at += 2
                change = replace(change, hunks=self.hunks())
        else:
            prefixes = 0 if both and both[0] == both[1] else 1  # diff.noprefix
            if self.at_file_lines():
                change = replace(self.text_file(prefixes), mode=mode)
            elif both:
                path = self.path(both[1], prefixes)
                source = None if "new file mode" in facts else path
                change = FileChange(path, source, mode=mode, drops_source="deleted file mode" in facts)
            else:
                raise self.error("the two names in the `diff --git` line above differ")
        change = replace(change, binary=self.binary(facts.get("index", "").partition("..")[0]))
        if change == FileChange(change.path, change.path):
            raise self.error(f"the change to {change.path} is missing; is the patch cut short?")
        return change

    def binary(self, old_id: str) -> Binary | None:
        if self.peek().startswith(b"Binary files "):
            self.at += 1
            return Binary(None)
        if self.peek() != b"GIT binary patch\n":
            return None
        self.at += 1
        blocks = []  # the change, and then its reverse
        while self.peek().startswith((b"literal ", b"delta ")):
            kind = self.take()
            blocks.append((kind, list(iter(lambda: self.take().strip(), b""))))
        try:
            return Binary(binary.decode(blocks[0][1]), blocks[0][0].startswith(b"delta"), old_id)
        except (ValueError, IndexError):
            raise self.error("the binary patch above is damaged") from None

    def text_file(self, prefixes: int = 1) -> FileChange:
        (old, old_is_1970), (new, new_is_1970) = (names.of_file_line(self.peek(i)) for i in (0, 1))
        path = self.path(old if new == "/dev/null" else new, prefixes)
        self.at += 2
        hunks = self.hunks()
        is_whole = len(hunks) == 1 and hunks[0].start == 0
        creates = old == "/dev/null" or (old_is_1970 and is_whole and not hunks[0].old)
        deletes = new == "/dev/null" or (new_is_1970 and is_whole and not hunks[0].new)
        return FileChange(path, None if creates else path, hunks, drops_source=deletes)

    def hunks(self) -> tuple[Hunk, ...]:
        hunks: list[Hunk] = []
        while match := HUNK_LINE.match(self.peek()):
            start, old_count, new_count = (int(group or 1) for group in match.groups())
            # With no old lines, the number names the line before the insertion.
            start -= bool(old_count)
            if start < (hunks[-1].start + len(hunks[-1].old) if hunks else 0):
                raise self.error("this hunk starts before the end of the one above it")
            self.at += 1
            hunks.append(self.hunk(start, old_count, new_count))
        if not hunks:
            raise self.error("expected a hunk's first line, such as '@@ -10,3 +10,4 @@'")
        return tuple(hunks)

    def hunk(self, start: int, old_count: int, new_count: int) -> Hunk:
        old: list[bytes] = []
        new: list[bytes] = []
        sides = {b" ": (old, new), b"-": (old,), b"+": (new,)}
        marks = b""
        while (len(old), len(new)) != (old_count, new_count):
            line = b" \n" if self.peek() == b"\n" else self.peek()  # editors strip a blank line's space
            if line[:1] not in sides or len(old) > old_count or len(new) > new_count:
                raise self.error("the hunk's length does not match the counts in its @@ line")
            self.at += 1
            if self.peek().startswith(b"\\"):  # "\ No newline at end of file"
                line = line[:-1]
                self.at += 1
            marks += line[:1]
            for side in sides[line[:1]]:
                side.append(line[1:])
        return Hunk(start, tuple(old), tuple(new), (marks.startswith(b" "), marks.endswith(b" ")))
