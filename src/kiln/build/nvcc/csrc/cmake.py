"""Turn the calls that nix/nvcc/csrc.cmake wrote down into each library's units and their flags."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypedDict

Call = tuple[str, list[str]]

FORCED_HEADER = "--pre-include=src/"

_KEYWORDS = {"PRIVATE", "PUBLIC", "INTERFACE", "BEFORE", "AFTER", "SYSTEM"}
_PROPERTIES = {
    "compile_options": "COMPILE_OPTIONS",
    "compile_definitions": "COMPILE_DEFINITIONS",
    "include_directories": "INCLUDE_DIRECTORIES",
}
_SOURCE_PROPERTIES = {"COMPILE_FLAGS", *_PROPERTIES.values()}


class Build(TypedDict):
    libraries: dict[str, dict[str, list[str]]]
    """Each library's source files, with nvcc's flags for each."""
    scripts: list[str]
    """The CMake files and generators that were run."""
    ignored: list[str]
    """The calls that kiln does not act on."""


def read_build(calls: Sequence[Call], capability: int) -> Build:
    libraries: dict[str, list[str]] = {}
    # By library or by source file, and under "" for all.
    settings: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    scripts, ignored = [], []
    for command, words in calls:
        plain = [word for word in words if word not in _KEYWORDS]
        if command == "python_add_library":
            libraries[words[0]] = [word for word in words[1:] if re.search(r"\.[a-z]+$", word)]
        elif command == "target_sources":
            libraries.setdefault(words[0], []).extend(plain[1:])
        elif command in ("include", "generate"):
            scripts.append(words[0])
        elif command.startswith("target_") and (name := _PROPERTIES.get(command.removeprefix("target_"))):
            settings[words[0]][name] += plain[1:]
        elif name := _PROPERTIES.get(command.removeprefix("add_")):
            settings[""][name] += plain
        elif not _set_on_sources(command, words, settings):
            ignored.append(f"{command}({' '.join(words)})")
    units = {
        library: {
            path: list(_flags(path, [settings[""], settings[library], settings[path]], capability))
            for path in map(posixpath.normpath, sources)
            if path.endswith((".cu", ".cpp", ".cc", ".c"))
        }
        for library, sources in libraries.items()
    }
    return Build(libraries=units, scripts=sorted(set(scripts)), ignored=ignored)


def _set_on_sources(command: str, words: list[str], settings: dict[str, dict[str, list[str]]]) -> bool:
    if command == "set_property" and words[0] == "SOURCE":
        end = words.index("PROPERTY")
    elif command == "set_source_files_properties":
        end = words.index("PROPERTIES")
    else:
        return False
    values: dict[str, list[str]] = {}
    for word in words[end + 1 :]:
        if word in _SOURCE_PROPERTIES:
            latest = values.setdefault(word, [])
        elif values:
            latest.append(word)
        else:
            return False
    for path in map(posixpath.normpath, set(words[:end]) - {"SOURCE", "APPEND"}):
        for name, added in values.items():
            settings[path][name] = [*(settings[path][name] if "APPEND" in words[:end] else []), *added]
    return True


def _flags(path: str, settings: Sequence[dict[str, list[str]]], capability: int) -> Iterator[str]:
    language = "CUDA" if path.endswith(".cu") else "CXX"

    def values(name: str) -> list[str]:
        text = ";".join(word for each in settings for word in each[name])
        text = re.sub(
            r"\$<\$<COMPILE_LANGUAGE:([\w,]+)>:([^>]*)>",
            lambda match: match[2] if language in match[1].split(",") else "",
            text,
        )
        return [word.removeprefix("SHELL:") for word in text.split(";") if word]

    yield from (f"-D{word.removeprefix('-D')}" for word in values("COMPILE_DEFINITIONS"))
    for folder in map(posixpath.normpath, values("INCLUDE_DIRECTORIES")):
        if f"{folder}/".startswith("csrc/"):
            yield f"-Isrc{folder.removeprefix('csrc')}"
    options = " ".join(values("COMPILE_OPTIONS") + values("COMPILE_FLAGS"))
    options = re.sub(r"(?<!\S)(?:-include|--pre-include)[ =]csrc/", FORCED_HEADER, options)
    if language == "CXX":
        yield from (
            word if word.startswith(("-D", "-std=", FORCED_HEADER)) else f"-Xcompiler={word}"
            for word in options.split()
        )
        return
    # Machine code for the target alone, also where upstream leaves the target to the driver's PTX compiler.
    own = re.findall(rf"code=sm_({capability}[af]?)\b", options)
    yield "-gencode=arch=compute_{0},code=sm_{0}".format(max(own, default=capability))
    yield from re.sub(r"-gencode[ =]\S+", "", options).split()
