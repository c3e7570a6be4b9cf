"""What a candidate has that the baseline does not, from the settings down to each kernel."""

from collections import Counter
from pathlib import PurePosixPath

from kiln.gate.side import Side
from kiln.release import diff, kernels
from kiln.release.oci.image import Image

_TITLES = {
    "identity": "build",
    "versions": "version",
    "packages": "package",
    "patches": "patch",
    "compiler_flags": "compiler flags",
    "serve_args": "profile flag",
    "serve_env": "profile variable",
    "gpu_libraries": "GPU library",
    "csrc": "csrc",
    "overwrites": "overwritten file",
}


def between(baseline: Side, candidate: Side, old: Image, new: Image) -> list[list[str]]:
    """Rows of the kind of thing, its name, and how it changed."""
    before, after = _settings(baseline), _settings(candidate)
    sections = {title: diff.changes(before[title], after[title]) for title in before}
    images = diff.compare(old, new) if old.digest != new.digest else {}
    sections |= {title: images.get(key) or {} for key, title in _TITLES.items()}
    rows = [
        [title, name.rpartition("site-packages/")[2], diff.describe(**change)]
        for title, changes in sections.items()
        for name, change in changes.items()
    ]
    for path, changes in (images.get("kernels") or {}).items():
        groups = Counter((kernels.readable(name), kind) for kind, names in changes.items() for name in names)
        rows += [
            ["kernel", name, f"{kind}, in {PurePosixPath(path).name}{f' ({count} variants)' * (count > 1)}"]
            for (name, kind), count in groups.items()
        ]
    # Code of kiln's own shows only as a changed layer.
    layers = images["pull"]["layers"] if images else []
    return rows + [["layer", layer["name"] or layer["digest"], "changed"] for layer in layers]


def _settings(side: Side) -> dict[str, dict[str, object]]:
    launch = side.launch
    return {
        "weights": {"model": launch.model, "revision": launch.revision, "files": side.weights},
        "argument": diff.flags(list(launch.args)),
        "variable": dict(launch.env),
    }
