"""What the self-test serves: a small GLM, or the first layers of a site's own checkpoint."""

import json
import random
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from kiln.errors import KilnError
from kiln_vllm.checkpoint.folder import Checkpoint
from kiln_vllm.selftest import numbers
from kiln_vllm.small_glm.checkpoint import write_tensors
from kiln_vllm.small_glm.tokenizer import SINK_TOKEN

_LAYER = re.compile(r"(?<=\blayers\.)\d+")
_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern")
_SPARSE_LAYERS = 2
_COPIED = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


class Prompts:
    """They begin as a chat does. Then comes Python's manual, or for random weights, random words."""

    def __init__(self, folder: Path, ordinary: bool) -> None:
        try:
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library has no class of its own
            raise KilnError(f"the model's tokenizer.json does not load: {error}") from error
        self._start = tokenizer.encode(SINK_TOKEN, add_special_tokens=False).ids[:1]
        self._text = (
            tokenizer.encode("\n".join(topics.values()), add_special_tokens=False).ids if ordinary else []
        )

    def __call__(self, lengths: Sequence[int], seed: int) -> list[list[int]]:
        if self._text:
            starts = random.Random(seed).sample(range(len(self._text) - max(lengths)), len(lengths))
            bodies = [self._text[start : start + n] for start, n in zip(starts, lengths, strict=True)]
        else:
            bodies = numbers.prompts(lengths, seed)
        return [self._start + body[1:] for body in bodies]


def write_first_layers(checkpoint: Checkpoint, folder: Path) -> None:
    """A checkpoint of its dense layers, two more and the MTP layer. The tensors' bytes stay as they are."""
    layers = checkpoint.config["num_hidden_layers"]
    cut = _Cut(layers, min(layers, checkpoint.config["first_k_dense_replace"] + _SPARSE_LAYERS))
    kept = {name: new for name in checkpoint.tensors if (new := cut.name(name))}
    needed, free = sum(checkpoint.tensors[name].size for name in kept), shutil.disk_usage(folder).free
    if needed > free:
        room = f"{needed / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} free"
        raise KilnError(f"the model's first layers take {room}; name another folder with --scratch")

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        for path in sorted({checkpoint.tensors[name].file for name in kept}):
            with safe_open(path, "pt") as file:
                yield from (
                    (kept[name], file.get_tensor(name)) for name in file.offset_keys() if name in kept
                )

    config = cut.names_in(checkpoint.config) | {"num_hidden_layers": cut.kept}
    config |= {key: config[key][: cut.kept] for key in _BY_LAYER if config.get(key)}
    try:
        write_tensors(tensors(), folder)
        (folder / "config.json").write_text(json.dumps(config))
        if (older := checkpoint.folder / "hf_quant_config.json").exists():
            (folder / older.name).write_text(json.dumps(cut.names_in(json.loads(older.read_bytes()))))
        for name in _COPIED:
            if (checkpoint.folder / name).exists():
                shutil.copyfile(checkpoint.folder / name, folder / name)
    except (OSError, ValueError, SafetensorError) as error:
        raise KilnError(f"cannot copy the model's first layers to {folder}: {error}") from error


@dataclass(frozen=True)
class _Cut:
    layers: int
    kept: int

    def name(self, text: str) -> str | None:
        """The MTP layer's number is the count of layers. None for a layer that is left out."""
        found = _LAYER.search(text)
        if not found or int(found[0]) < self.kept:
            return text
        return _LAYER.sub(str(self.kept), text, 1) if int(found[0]) == self.layers else None

    def names_in(self, value: Any) -> Any:
        """A quantization config names layers in its lists and in its keys."""
        if isinstance(value, dict):
            return {self.name(key): self.names_in(each) for key, each in value.items() if self.name(key)}
        if isinstance(value, list):
            kept = [each for each in value if not isinstance(each, str) or self.name(each) is not None]
            return [self.name(each) if isinstance(each, str) else self.names_in(each) for each in kept]
        return value
