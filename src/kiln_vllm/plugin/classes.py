"""vLLM's classes as the features extend them. `classes.NAME` is one, for any class in kiln_vllm.upstream.

A manifest's `extends` names a subclass. Where several features extend one class, it inherits from them all,
and a feature's `super()` reaches the features that it requires.
"""

import functools
import importlib

from kiln_vllm import upstream
from kiln_vllm.plugin.feature import installed


def subclasses(name: str) -> list[type]:
    found = []
    for feature in reversed(installed().values()):
        if path := feature.extends.get(name):
            module, _, subclass = path.rpartition(".")
            found.append(getattr(importlib.import_module(f"{feature.package}.{module}"), subclass))
    return found


@functools.cache
def extended(name: str, chosen: type | None = None) -> type:
    """vLLM's class of that name, or the subclass that vLLM has `chosen`. Any other choice stays as it is."""
    base: type = getattr(upstream, name)
    chosen = chosen or base
    if not (issubclass(chosen, base) and (ours := subclasses(name))):
        return chosen
    return type(chosen.__name__, (*ours, chosen), {"__module__": __name__})


def __getattr__(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return extended(name)
