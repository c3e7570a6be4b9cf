"""The manifests of kiln's own features, as the table that the docs show."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from kiln.build import places
from kiln.build.pins.wanted import read_toml
from kiln.errors import KilnError
from kiln.formats.schema import Json

_HEAD = """# The features

`./kiln features --markdown` makes this page from the manifests. [Features](features.md) says how they work.
Each manifest also says why its feature exists and when it can go; `./kiln features --json` prints them.

| feature | does | switch | needs | patches |
| --- | --- | --- | --- | --- |
"""


def _manifest(path: Path) -> Json:
    if "summary" not in (manifest := read_toml(path, str(path))):
        raise KilnError(f"{path} lacks 'summary'")
    return manifest


def manifests() -> dict[str, Json]:
    paths = sorted(places.PACKAGE.with_name("kiln_vllm").glob("features/*/feature.toml"))
    return {path.parent.name.replace("_", "-"): _manifest(path) for path in paths}


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words if word)


def page(features: Mapping[str, Json]) -> str:
    rows = (
        (
            _code([name]),
            each["summary"],
            _code([each.get("switch", "")]),
            _code(each.get("needs", [])),
            _code(each.get("patches", [])),
        )
        for name, each in features.items()
    )
    return _HEAD + "".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |\n" for row in rows)
