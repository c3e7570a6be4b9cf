"""Reading a plan: a user's TOML file laid over default.toml, checked before anything is stopped."""

import dataclasses
import json
import sys
from importlib import resources
from pathlib import Path
from typing import Any, get_type_hints

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.gate import nesting
from kiln.gate.plan import arms, checks
from kiln.gate.plan.model import VERSION, Plan
from kiln.system.textfile import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# What the runs that wrote version 1 evidence did not do.
_NOT_IN_VERSION_1 = {"extra_time_s": 0, "first_token_requests": 0, "kernel_time": False}


def default_text() -> str:
    return resources.files("kiln.gate.plan").joinpath("default.toml").read_text(encoding="utf-8")


def load(path: Path | None, runtime: str = "docker") -> Plan:
    """`runtime` is for a plan that names none."""
    if path is None:
        return from_table({"server": {"runtime": runtime}}, "the default plan")
    try:
        table = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{path} is not valid TOML: {error}") from None
    if isinstance(server := table.setdefault("server", {}), dict):
        server.setdefault("runtime", runtime)
    return from_table(table, str(path))


def from_evidence(table: dict[str, Any], version: int, source: str) -> Plan:
    """A stored plan is whole. What a later kiln measures must not change an old verdict."""
    if version == 1:
        table = table | {"fixed_work": table["fixed_work"] | _NOT_IN_VERSION_1, "agent_loop": {"turns": 0}}
    return from_table(table, source)


def from_table(table: dict[str, Any], source: str) -> Plan:
    """`table` over the default plan."""
    schema.check_version(table.get("version", VERSION), VERSION, source, "version")
    try:
        if nesting.too_deep(table):
            raise KilnError("it is nested too deeply")
        plan: Plan = _build(Plan, tomllib.loads(default_text()) | {"arms": []}, table, "")
        for problem in checks.problems(plan):
            raise KilnError(problem)
    except KilnError as error:
        raise KilnError(f"{source}: {error}") from None
    return plan


def _spelling(key: str) -> str:
    return key.replace("-", "_")


def _build(kind: Any, defaults: dict[str, Any], given: dict[str, Any], prefix: str) -> Any:
    """One table. `-` and `_` are the same in a key, since flags use one and TOML habit the other."""
    names = {_spelling(key): key for key in defaults}
    values = {_spelling(key): value for key, value in given.items()}
    if len(values) < len(given):
        raise KilnError(f"[{prefix.rstrip('.')}] has one key twice, spelt with - and with _")
    for key in given:
        if _spelling(key) not in names:
            raise KilnError(f"unknown key {prefix}{key}; {_suggestion(key, defaults)}")
    fields, annotated = {}, get_type_hints(kind, include_extras=True)
    for name, hint in get_type_hints(kind).items():
        default, place = defaults[names[name]], prefix + names[name]
        value = values.get(name, default)
        if dataclasses.is_dataclass(hint):
            if not isinstance(value, dict):
                raise KilnError(f"{place} must be a table, [{place}], not {value!r}")
            fields[name] = _build(hint, default, value, f"{place}.")
        elif name == "arms":
            fields[name] = arms.parse(value)
        else:
            fields[name] = _typed(value, hint, place)
        for rule in getattr(annotated[name], "__metadata__", ()):
            if problem := rule(value):
                raise KilnError(f"{place} {problem}")
    return kind(**fields)


def _suggestion(key: str, known: dict[str, Any]) -> str:
    if close := schema.suggestion(key, known):
        return close
    for section, table in tomllib.loads(default_text()).items():
        if isinstance(table, dict) and _spelling(key) in table:
            return f"it belongs under [{section}]"
    return f"the keys here are {', '.join(known)}"


def _typed(value: Any, hint: Any, place: str) -> Any:
    if problem := schema.problem(value, hint, place):
        raise KilnError(problem)
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise KilnError(f"{place} cannot be sent as JSON; put it in quotes") from None
    if any(
        isinstance(each, str) and "\0" in each for each in (value if isinstance(value, list) else [value])
    ):
        raise KilnError(f"{place} holds a NUL character")
    return value
