"""The command line of `vllm serve`, read as vLLM reads it, with no need of vLLM.

A flag has one name here, its long form with dashes and no `--`, however it was spelt.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kiln.errors import UsageError
from kiln.formats.flag_names import LISTS, OPTIONAL, SHORT, SWITCHES, VALUED, name_of

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_SCALED = r"(\d+(?:\.\d+)?)([kKmMgGtT])"


@dataclass(frozen=True)
class Setting:
    """One flag with its value. `keys` are those of a dotted flag, such as `-cc.mode=3`."""

    name: str
    value: Any
    words: tuple[str, ...]
    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Flags:
    model: str | None = None
    config: str | None = None  # the path given to --config. What it holds is not among the settings
    settings: tuple[Setting, ...] = ()
    problems: tuple[str, ...] = ()  # what vLLM would refuse

    @cached_property
    def values(self) -> dict[str, Any]:
        """Each flag's last value: True or False, None for `None`, text, a list, or a JSON object."""
        values: dict[str, Any] = {}
        for each in self.settings:
            values[each.name] = _put(values.get(each.name), each.keys, each.value)
        return values

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def number(self, name: str, default: int) -> int:
        value = self.get(name)
        try:
            return default if value is None else _number(str(value))
        except ValueError:
            raise UsageError(f"--{name} takes a whole number, not {value!r}") from None

    @property
    def gpus(self) -> int:
        """How many GPUs this server takes on its own machine."""
        sizes = (f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "prefill-context"))
        replica = math.prod(self.number(name, 1) for name in sizes)
        replicas, nodes = self.number("data-parallel-size", 1), self.number("nnodes", 1)
        if nodes > 1:
            return max(replica * replicas // nodes, 1)
        if self.get("data-parallel-rank") is not None or self.get("data-parallel-external-lb"):
            replicas = 1
        return replica * self.number("data-parallel-size-local", replicas)

    @property
    def offloaded_gib(self) -> int:
        return math.ceil(self.offloaded_bytes / 2**30)

    @property
    def offloaded_bytes(self) -> int:
        """How much host memory the flags give to a copy of the KV cache."""
        size = self.get("kv-offloading-size")
        if size is None or self.get("kv-offloading-backend", "native") != "native":
            return 0
        try:
            return max(math.ceil(float(str(size)) * 2**30), 0)
        except (ValueError, OverflowError):
            raise UsageError(f"--kv-offloading-size takes a number of GiB, not {size!r}") from None

    def over(self, base: "Flags") -> "Flags":
        """These on top of `base`. A flag replaces the base's, and a dotted flag changes one key of it."""
        replaced = {each.name for each in self.settings if not each.keys}
        kept = tuple(each for each in base.settings if each.name not in replaced)
        return Flags(
            self.model or base.model, self.config, kept + self.settings, base.problems + self.problems
        )

    def without(self, *names: str) -> "Flags":
        return replace(self, settings=tuple(each for each in self.settings if each.name not in names))

    def checked(self) -> "Flags":
        if self.problems:
            raise UsageError(self.problems[0])
        return self

    def words(self) -> list[str]:
        """The settings as they were spelt, without the model and --config.

        Dotted flags become one JSON object, since vLLM lets one discard the rest of its flag's keys.
        """
        dotted = dict.fromkeys(each.name for each in self.settings if each.keys)
        plain = [word for each in self.settings if each.name not in dotted for word in each.words]
        return plain + [word for name in dotted for word in (f"--{name}", json.dumps(self.values[name]))]


def parse(words: Sequence[str]) -> Flags:
    """Never fails, so that a stored command line can always be shown. `checked()` raises its problems."""
    models: list[str] = []
    configs: list[str] = []
    problems: list[str] = []
    whole: list[Setting] = []
    dotted: dict[tuple[str, ...], Setting] = {}
    for flag, following in _groups(words):
        if flag is None:
            models += following
            continue
        setting = _setting(flag, following)
        models += following[len(setting.words) - 1 :]
        if setting.value is True and (setting.name in VALUED | LISTS) and not setting.keys:
            problems.append(f"{flag} needs a value")
        elif setting.keys and setting.words == (flag,) and "=" not in flag:
            problems.append(f"{flag} needs a value, as in {flag}=true")
        elif setting.keys:
            before = dotted.pop((setting.name, *setting.keys), None)
            if before and isinstance(before.value, list) and isinstance(setting.value, list):
                setting = replace(setting, value=before.value + setting.value)
            dotted[(setting.name, *setting.keys)] = setting
        elif setting.name in ("model", "config"):
            (models if setting.name == "model" else configs).append(_given(setting.words)[0])
        else:
            if setting.name in SWITCHES and "=" in flag:
                problems.append(
                    f"{flag}: this flag takes no value; write --{setting.name} or --no-{setting.name}"
                )
            whole.append(setting)
    if len(models) > 1:
        problems.append(f"the model is named twice, as {models[0]!r} and {models[1]!r}, or a flag is missing")
    if len(configs) > 1:
        problems.append("--config is given twice; vLLM reads one file")
    return Flags(
        next(iter(models), None), next(iter(configs), None), (*whole, *dotted.values()), tuple(problems)
    )


def effective(profile: Sequence[str], user: Sequence[str]) -> Flags:
    """What an image with this profile serves with, given the container's arguments.

    If the result has a `config`, that file may replace any flag which `user` does not set.
    """
    return parse(user).over(parse(profile))


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def _groups(words: Sequence[str]) -> Iterator[tuple[str | None, list[str]]]:
    """Each flag with the words up to the next. Words before any flag come under None."""
    flag: str | None = None
    following: list[str] = []
    for word in words:
        if is_flag(word):
            yield flag, following
            flag, following = word, []
        else:
            following.append(word)
    yield flag, following


def _given(words: Sequence[str]) -> list[str]:
    _, equals, value = words[0].partition("=")
    return [value] if equals else list(words[1:])


def _setting(flag: str, following: list[str]) -> Setting:
    head = flag.partition("=")[0]
    if flag[:2] in SHORT and head not in SHORT and head.partition(".")[0] not in SHORT:  # as in -O3
        return Setting(SHORT[flag[:2]], flag[2:], (flag,))
    spelt, *keys = head.removesuffix("+").split(".")
    name, on = name_of(spelt)
    if "=" in flag or (not keys and (name in SWITCHES or not on)):
        following = []
    elif keys or name in VALUED | OPTIONAL:
        following = following[:1]
    words = (flag, *following)
    given = _given(words)
    value: Any
    if not given:
        value = on
    elif keys:
        value = given[0].split(",") if head.endswith("+") else _key_value(given[0])
    else:
        value = given if name in LISTS or len(given) > 1 else _value(given[0])
    return Setting(name, value, words, tuple(keys))


def _value(text: str) -> Any:
    if text in ("", "None"):
        return None
    if not text.lstrip().startswith("{"):
        return text
    # vLLM takes 80g for a number in JSON too.
    plain = re.sub(
        rf'"(?:[^"\\]|\\.)*"|\b{_SCALED}\b', lambda m: str(_key_value(m[0])) if m[1] else m[0], text
    )
    try:
        return json.loads(plain)
    except (ValueError, RecursionError):
        return text


def _key_value(text: str) -> Any:
    for read in (json.loads, _number):
        try:
            return read(text)
        except (ValueError, RecursionError, OverflowError):
            continue
    return text


def _number(text: str) -> int:
    """`1k` is 1,000 and `1K` is 1,024."""
    if not (match := re.fullmatch(_SCALED, text.strip())):
        return int(text)
    power = "kmgt".index(match[2].lower()) + 1
    return int(float(match[1]) * 1000**power if match[2].islower() else int(match[1]) * 1024**power)


def _put(into: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    inner: Mapping[str, Any] = into if isinstance(into, dict) else {}
    return {**inner, keys[0]: _put(inner.get(keys[0]), keys[1:], value)}
