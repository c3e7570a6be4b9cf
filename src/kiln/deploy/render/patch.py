"""A site's own additions to a Compose file or a Kubernetes manifest."""

import json
from pathlib import Path
from typing import Any

from kiln.errors import UsageError
from kiln.formats.schema import Json
from kiln.system import textfile

_DEEPEST = 30
_KINDS: dict[type, str] = {dict: "an object", list: "a list"}


def read(path: Path) -> Json:
    def unique(pairs: list[tuple[str, Any]]) -> Json:
        keys = [key for key, _ in pairs]
        if len(found := dict(pairs)) < len(keys):
            raise UsageError(f"--patch {path} has {max(keys, key=keys.count)!r} twice in one object")
        return found

    try:
        patch = json.loads(textfile.read_text(path), object_pairs_hook=unique)
        is_deep = "\n" + " " * _DEEPEST in json.dumps(patch, allow_nan=False, indent=1)
    except (ValueError, RecursionError) as error:
        mend = "; it cannot be YAML" if path.suffix in (".yaml", ".yml") else ""
        raise UsageError(f"--patch {path} is not valid JSON: {error}{mend}") from None
    if is_deep or not isinstance(patch, dict):
        raise UsageError(f"--patch {path} must be one JSON object, under {_DEEPEST} levels deep")
    return patch


def merged(base: Any, patch: Any, place: str = "") -> Any:
    """Objects merge, and null deletes. A list's item merges with the one that it names, or else is added."""
    if type(base) in _KINDS and type(patch) is not type(base):
        raise UsageError(
            f"--patch must give {place} as {_KINDS[type(base)]}, or what kiln sets there would be lost"
        )
    if isinstance(patch, dict):
        result = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None and key in result:
                del result[key]
            else:
                result[key] = merged(result.get(key), value, f"{place}.{key}".lstrip("."))
        return result
    if not isinstance(base, list):
        return patch
    items = list(base)
    for item in patch:
        position = next((number for number, other in enumerate(items) if _names(item, other)), None)
        if position is None:
            items.append(item)
        else:
            items[position] = merged(items[position], item, f"{place}[{position}]")
    return items


def _names(item: object, other: object) -> bool:
    """One volume may be mounted in several places, so a mount goes by its place."""
    if not (isinstance(item, dict) and isinstance(other, dict)):
        return False
    key = next((key for key in ("mountPath", "name") if item.get(key) is not None), None)
    return key is not None and item[key] == other.get(key)
