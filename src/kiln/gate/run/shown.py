"""Is the server running with the model, revision, arguments and variables that a promotion would pin?"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kiln.formats import logged_flags
from kiln.formats.flags import Setting
from kiln.gate.side import Side


@dataclass(frozen=True)
class Shown:
    """What a running server shows of itself. None of it is kept, as it may hold secrets."""

    described: str  # by server.identify, or by the container runtime
    models: str  # its reply to /v1/models
    logged: Mapping[str, str] | None  # vLLM's own account of its flags


@dataclass(frozen=True)
class Unseen:
    what: str
    needed: bool = True  # else it is only noted, as something that these gates do not vouch for


def unseen(side: Side, other: Side, seen: Shown) -> list[Unseen]:
    return [*_weights(side, other, seen), *_variables(side, other, seen), *_arguments(side, seen)]


def _weights(side: Side, other: Side, seen: Shown) -> Iterator[Unseen]:
    """Where both sides name the same, no change is being vouched for, and the site's own weights will do."""
    logged = seen.logged or {}
    told = " ".join([seen.described, seen.models, logged.get("model", ""), logged.get("revision", "")])
    for what, ours, theirs in (
        ("the model", side.launch.model, other.launch.model),
        ("the revision", side.launch.revision, other.launch.revision),
    ):
        if ours and not re.search(rf"(?<![\w.-]){re.escape(ours)}(?![\w.-])", told):
            yield Unseen(f"{what} {ours}", needed=ours != theirs)


def _variables(side: Side, other: Side, seen: Shown) -> Iterator[Unseen]:
    """Never from the log, where vLLM also names variables that it merely advises."""
    for name, value in side.launch.env.items():
        if not _has_words(seen.described, f"{name}={value}"):
            yield Unseen(f"the variable {name}={value}")
    for name, value in other.launch.env.items():
        if name not in side.env and _has_words(seen.described, f"{name}={value}"):  # perhaps the image's own
            yield Unseen(f"the absence of {name}={value}", needed=False)


def _arguments(side: Side, seen: Shown) -> Iterator[Unseen]:
    given, logged = side.site_flags, seen.logged
    states = {" ".join(each.words): _shows(each, side, seen) for each in given.settings}
    # vLLM logs no flag that restates its default. If it took one of the site's flags, it was given them all.
    needed = logged is None or not any(states.values())
    for words, shown in states.items():
        if not shown:
            yield Unseen(f"the argument {words}", needed=needed or shown is False)
    if given.config and not _has_words(seen.described, given.config):  # vLLM logs what it holds instead
        yield Unseen(f"the argument --config {given.config}", needed=logged is None)


def _shows(setting: Setting, side: Side, seen: Shown) -> bool | None:
    """None where nothing speaks for or against it."""
    logged, value = (seen.logged or {}).get(setting.name), side.serve_flags.get(setting.name)
    if logged is not None:
        return not (logged_flags.contradicts(logged, value) or (value is None and logged not in ("", "None")))
    if _has_words(seen.described, *setting.words):
        return True
    if seen.logged is None:
        return None
    replaces_the_profiles = side.profile_flags.get(setting.name, value) != value
    return True if replaces_the_profiles or logged_flags.is_default(setting.name, value) else None


def _has_words(text: str, *words: str) -> bool:
    """In a row, whether parted by spaces, lines or NULs, or listed as a shell, Go or JSON would."""
    gap = r"""[\s\0"',\[\]]"""
    spelt = (f"(?:{re.escape(word)}|{re.escape(word.replace(chr(34), chr(92) + chr(34)))})" for word in words)
    return bool(re.search(f"(?:^|{gap}){f'{gap}+'.join(spelt)}(?:$|{gap})", text))
