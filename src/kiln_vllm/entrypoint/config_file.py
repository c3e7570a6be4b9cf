"""The YAML file of `vllm serve --config`, as flags.

vLLM's own reading loses things: it drops `false` and an empty list, so the default comes back, and passes
a list of objects as Python's repr.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from kiln.errors import UsageError
from kiln.formats import flags
from kiln.formats.flag_names import LISTS, ONE_WAY, OPTIONAL, REPEATED, SWITCHES, VALUED, name_of
from kiln.formats.flags import Flags


def read(path: Path) -> tuple[Flags, list[str]]:
    """The file's settings, and the flags that it leaves to vLLM's default by giving them no value."""
    words: list[str] = []
    unset = []
    seen: dict[tuple[str, str], str] = {}
    try:
        for key, value in _pairs(path):
            if not flags.is_flag(f"--{key}") or "=" in key:
                raise UsageError(f"{key!r} is not a flag's name; write it as in `tensor-parallel-size: 4`")
            spelt, _, inner = key.partition(".")
            name, on = name_of(f"--{spelt}")
            if name == "config":
                raise UsageError("it cannot name another config file")
            if (name, inner) in seen:
                raise UsageError(f"it sets one flag twice, as {seen[name, inner]} and {key}")
            seen[name, inner] = key
            if inner:
                words.append(f"--{key}={_text(value)}")
            elif given := _words(name, on, value):
                words += given
            else:
                unset.append(name)
        return flags.parse(words).checked(), unset
    except UsageError as error:
        raise UsageError(f"--config {path}: {error}") from None


def _pairs(path: Path) -> list[tuple[str, Any]]:
    """In the file's order, with a key that is there twice given twice."""
    import yaml  # only the image has it

    try:
        data = path.read_bytes()
        settings, tree = yaml.safe_load(data), yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"cannot read it ({error.strerror}); is it mounted?") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"it is not YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError("it must map flags to values, as in `tensor-parallel-size: 4`")
    written = [key.value for key, _ in tree.value]
    nodes = {key.value: node for key, node in tree.value}
    return [
        (str(key), _as_written(value, nodes.get(key), name_of(f"--{key}")[0] in LISTS | REPEATED))
        for key, value in settings.items()
        for _ in range(written.count(key) or 1)
    ]


def _as_written(value: Any, node: Any, is_words: bool) -> Any:
    """To YAML the name 5.10 is 5.1, and the revision 0123456 is 42798. vLLM reads the text for itself."""
    if node is not None and is_words and isinstance(value, list):
        return [_as_written(item, inner, False) for item, inner in zip(value, node.value, strict=True)]
    return node.value if node is not None and type(value) in (int, float, datetime) else value


def _words(name: str, on: bool, value: Any) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        if name in VALUED | LISTS:
            raise UsageError(f"{name} takes a value, not true or false; put it in quotes, or write null")
        if value == on:
            return [f"--{name}"]
        return [] if name in ONE_WAY | OPTIONAL else [f"--no-{name}"]
    if name in SWITCHES:
        raise UsageError(f"{name} takes true or false, with no quotes")
    if isinstance(value, list) and name in REPEATED:
        return [f"--{name}={_text(item)}" for item in value]
    if not isinstance(value, list) or name in VALUED:
        return [f"--{name}={_text(value)}"]
    if any(flags.is_flag(_text(item)) for item in value):
        raise UsageError(f"an item of {name} starts with a dash, which vLLM would read as a flag")
    return [f"--{name}", *map(_text, value)]


def _text(value: Any) -> str:
    if not isinstance(value, dict | list | bool | None):
        return str(value)
    try:
        return json.dumps(value, default=str)
    except (TypeError, ValueError) as error:
        raise UsageError(f"a value cannot be passed as JSON: {error}") from error
