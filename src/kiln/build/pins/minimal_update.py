"""Resolve again, and move no more pins than must move.

uv's own preferences will not do. They give a version up if the first index that has it lacks a fitting wheel,
and they can keep a package back that was asked to move.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from packaging.version import Version

from kiln.build.pins.uv import Unsatisfiable

Packages = list[dict[str, Any]]


def resolve(
    under: Callable[[list[str]], Packages], held: Mapping[str, str], upgrade: Collection[str]
) -> Packages:
    """`under` resolves under some constraints. `held` has the versions so far, by name."""
    kept: list[str] = []
    answer: Packages = []

    def hold(names: list[str]) -> bool:
        nonlocal answer
        constraints = [f"{name}=={held[name]}" for name in names]
        try:
            answer = under(kept + constraints)
        except Unsatisfiable:
            return False
        kept.extend(constraints)
        return True

    def hold_most(names: list[str]) -> None:
        if names and not hold(names) and len(names) > 1:
            hold_most(names[: len(names) // 2])
            hold_most(names[len(names) // 2 :])

    if held and not held.keys() & upgrade and hold(list(held)):
        return answer
    answer = under([])
    newest = {package["name"]: package.get("version") for package in answer}
    drifted = []
    for name, version in held.items():
        found = newest.get(name)
        if found and (found == version or (name in upgrade and Version(found) > Version(version))):
            kept.append(f"{name}=={found}")
        else:
            drifted.append(name)
    hold_most(drifted)
    return answer
