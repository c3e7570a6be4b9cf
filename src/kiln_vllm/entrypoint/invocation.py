"""What the container's arguments ask for: the server, or another of the image's programs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

_OTHER_SUBCOMMANDS = ("bench", "chat", "collect-env", "complete", "run-batch", "--version")
# Images and charts differ in how much of the server's command they leave to the entry point.
_SERVER_COMMANDS = (
    ["serve"],
    ["vllm", "serve"],
    *([python, "-m", "vllm.entrypoints.openai.api_server"] for python in ("python", "python3")),
)


def server_arguments(user: Sequence[str]) -> list[str]:
    """The arguments without the `vllm serve`, or its like, that they may start with."""
    start = next((words for words in _SERVER_COMMANDS if list(user[: len(words)]) == words), [])
    return list(user[len(start) :])


def other_command(user: Sequence[str], path: str) -> list[str] | None:
    """The command to run as it stands, or None if the server is meant."""
    arguments = server_arguments(user)
    if len(arguments) == len(user) > 0:
        if user[0] in _OTHER_SUBCOMMANDS:
            return ["vllm", *user]
        if _is_program(user[0], path):
            return list(user)
    if any(word.partition("=")[0] in ("-h", "--help") for word in arguments):
        return ["vllm", "serve", *arguments]
    return None


def _is_program(word: str, path: str) -> bool:
    """A model can be one file, and some mounts mark every file executable, so the first bytes decide."""
    found = None if Path(word).is_dir() else shutil.which(word, path=path)
    if found is None:
        return False
    try:
        with Path(found).open("rb") as file:
            return file.read(4).startswith((b"#!", b"\x7fELF"))
    except OSError:
        return False
