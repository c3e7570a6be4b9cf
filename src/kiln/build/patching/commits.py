"""A fork's commits, from its repository or from the files that git and diff write."""

import email
import email.policy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kiln.build.patching.model import Commit, FileChange
from kiln.build.patching.parse import normalise, parse
from kiln.errors import KilnError, UsageError
from kiln.system import programs, textfile
from kiln.system.progress import say

_ENCODED = re.compile(rb"(?mi)^Content-Transfer-Encoding: *(quoted-printable|base64)")


@dataclass(frozen=True)
class ForkCommit:
    subject: str
    body: str
    files: tuple[FileChange, ...]


def from_files(paths: Sequence[Path]) -> Iterator[ForkCommit]:
    for path in paths:
        data = normalise(textfile.read_bytes(path), str(path))
        if encoded := _ENCODED.search(data):
            raise KilnError(
                f"{path} is a mail in {encoded[1].decode()}, which changes a diff's text; "
                "apply it with `git am`, and import the commits with --git"
            )
        if len(paths) > 1 and data.startswith(b"From ") and b"\ndiff --git " not in data:
            say(f"{path} is a mail with no diff, such as a cover letter")
            continue
        for commit in parse(str(path), data).commits:
            subject, body = path.stem, commit.header.decode(errors="surrogateescape")
            if commit.header.startswith(b"From "):
                mail = email.message_from_bytes(commit.header, policy=email.policy.default)
                subject = re.sub(r"^\[[^]]*PATCH[^]]*\]\s*", "", mail.get("Subject", subject))
                body = re.split(r"(?m)^---$", body.partition("\n\n")[2])[0]
                _count_files(path, subject, commit)
            yield ForkCommit(subject, body.strip(), commit.files)


def _count_files(path: Path, subject: str, commit: Commit) -> None:
    """A mail that was cut between two files still reads as a diff, but its summary counts them."""
    stated = re.findall(rb"(?m)^ (\d+) files? changed", commit.header.partition(b"\n---\n")[2])
    if stated and (found := len({change.path for change in commit.files})) < int(stated[-1]):
        say(f"warning: {subject!r} changes {int(stated[-1])} files, but {path} holds only {found}")


def from_git(folder: Path, commits: str, can_follow: Callable[[FileChange], bool]) -> Iterator[ForkCommit]:
    """A rename that the caller cannot follow is given as a deletion and a new file."""

    def git(*words: str) -> bytes:
        # Variables such as GIT_DIR, which a hook sets, would override the folder.
        env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
        done = programs.run(["git", "-C", str(folder), *words], timeout=None, env=env)
        return done.require(f"cannot read {commits} in {folder}").stdout

    def lines(*words: str) -> list[str]:
        return git(*words).decode(errors="surrogateescape").splitlines()

    def changes(old: str, new: str) -> tuple[FileChange, ...]:
        for renames in ("--find-renames", "--no-renames"):
            text = git(
                "diff-tree", "-r", "-p", "--binary", "--no-ext-diff", "--no-textconv", renames, old, new
            )
            files = parse(f"commit {new[:12]}", text).files if text else ()
            if all(map(can_follow, files)):
                break
        return files

    if not (ends := re.fullmatch(r"([^-].*?)\.\.\.?([^-.].*)?", commits)):
        raise UsageError(
            f"{commits!r} is not a range of commits; write BASE..HEAD, such as v0.35.0..my-branch"
        )
    base, head = (lines("rev-parse", "--verify", f"{end or 'HEAD'}^{{commit}}")[0] for end in ends.groups())
    rows = [
        line.split()
        for line in lines("rev-list", "--reverse", "--topo-order", "--parents", f"{base}..{head}")
    ]
    if not rows:
        raise KilnError(f"{commits} holds no commit in {folder}")
    if any(len(row) == 1 for row in rows):
        raise KilnError(
            f"the two ends of {commits} share no history in {folder}; if it is shallow, fetch more"
        )
    if ends[2] in (None, "HEAD") and lines("rev-parse", "--is-inside-work-tree") == ["true"]:
        edited = lines("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
        for line in edited[:1]:
            say(f"warning: changes that are not committed are left out, such as that to {line[3:]}")
    if any(len(row) > 2 for row in rows):
        say(f"{commits} holds a merge, so its commits become one patch")
        subjects = lines(
            "log", "--no-show-signature", "--reverse", "--no-merges", "--format=%s", f"{base}..{head}"
        )
        yield ForkCommit(
            "The fork's changes", "\n".join(subjects), changes(lines("merge-base", base, head)[0], head)
        )
        return
    for commit, parent in rows:
        subject, *body = lines("log", "--no-show-signature", "-1", "--format=%s%n%b", commit)
        yield ForkCommit(subject, "\n".join(body).strip(), changes(parent, commit))
