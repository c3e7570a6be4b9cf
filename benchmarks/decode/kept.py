"""The file in which a benchmark gathers arms that cannot share a GPU, and so run one after another."""

import json

from .server import BenchmarkError


def earlier_arms(path, key, conditions, servers):
    """The arms under `key`, provided that they ran under the same conditions and have other names."""
    if path is None or not path.exists():
        return {}
    try:
        kept = json.loads(path.read_bytes())
        arms, alike = dict(kept[key]), all(kept[name] == value for name, value in conditions.items())
    except (OSError, ValueError, KeyError, TypeError):
        raise BenchmarkError(f"{path} is not a file that this benchmark wrote") from None
    if not alike:
        raise BenchmarkError(f"{path} is of another model, GPU or options; name a new file")
    if again := [server.name for server in servers if server.name in arms]:
        raise BenchmarkError(f"{path} has an arm named {again[0]!r} already; give this run another name")
    return arms
