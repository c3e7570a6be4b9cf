"""Find a checkpoint's files as vLLM does, and read their headers."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.formats.safetensors import Tensor, read_header, read_start

INDEX = "model.safetensors.index.json"
_OPTIONAL = ("generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")


@dataclass
class Checkpoint:
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    # From config.json or else hf_quant_config.json, under the former's names.
    quantization: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def locate(model: str, revision: str | None, environ: Mapping[str, str]) -> Path | None:
    """The folder of that name, or the Hugging Face cache's snapshot of it."""
    # Unlike Path's, these tests are false where they are not permitted.
    if os.path.isdir(model):  # noqa: PTH112
        return Path(model)
    hub = Path(environ.get("HF_HUB_CACHE") or Path(environ["HF_HOME"], "hub"))
    repository = hub / f"models--{model.replace('/', '--')}"
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / commit).read_text().strip()
    snapshot = repository / "snapshots" / commit
    return snapshot if os.path.isdir(snapshot) else None  # noqa: PTH112


def read(folder: Path) -> Checkpoint:
    """Every fault of its files is listed, since finding them one start at a time is slow."""
    found = Checkpoint(folder)
    try:
        present = {path.name for path in folder.iterdir()}
        found.config = _object(folder / "config.json")
        found.quantization = _quantization(folder, found.config, present)
        places = _places(folder / INDEX) if INDEX in present else {}
    except OSError as error:
        found.faults.append(f"user {os.getuid()} cannot list {folder}: {error.strerror}")
        return found
    except KilnError as error:
        found.faults.append(str(error))
        return found

    shards = set(places.values()) or {name for name in present if name.endswith(".safetensors")}
    for name in [*sorted(shards), *(name for name in _OPTIONAL if name in present)]:
        try:
            if name in shards:
                found.tensors |= read_header(folder / name)
            elif name.endswith(".json"):
                _object(folder / name)
            else:
                read_start(folder / name)
        except KilnError as error:
            found.faults.append(str(error))
    if not shards and not any(name.endswith((".bin", ".pt", ".gguf")) for name in present):
        found.faults.append(f"{folder} holds no weights; download its *.safetensors files")
    return found


def _object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_start(path).decode())
    except (RecursionError, ValueError) as error:
        raise KilnError(f"{path} is not JSON in UTF-8: {error}") from error
    if not isinstance(value, dict):
        raise KilnError(f"{path} does not hold a JSON object")
    return value


def _places(index: Path) -> dict[str, str]:
    places = _object(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise KilnError(f"{index} has no weight_map from tensors to files; download it again")
    return places


def _quantization(folder: Path, config: dict[str, Any], present: set[str]) -> dict[str, Any]:
    settings = config.get("quantization_config")
    if not settings and "hf_quant_config.json" in present:
        settings = {"quant_method": "modelopt", **_object(folder / "hf_quant_config.json")}
    if not isinstance(settings, dict):
        return {}
    if isinstance(settings.get("quantization"), dict):
        settings = settings | settings["quantization"]
    lists = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
    return {**settings, "ignore": next((settings[key] for key in lists if settings.get(key)), [])}
