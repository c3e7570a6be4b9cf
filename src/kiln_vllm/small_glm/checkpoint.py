"""Write a small GLM as a folder that vLLM loads like any other model."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from kiln.errors import KilnError
from kiln_vllm.checkpoint.folder import INDEX
from kiln_vllm.small_glm import config, weights
from kiln_vllm.small_glm.design import Design
from kiln_vllm.small_glm.tokenizer import STOP_TOKENS, build_tokenizer, save_tokenizer

_SHARD_BYTES = 2 * 10**9


def write_checkpoint(design: Design, folder: Path) -> None:
    tokenizer = build_tokenizer(design.vocabulary)
    documents = config.files(design, [tokenizer.token_to_id(token) for token in STOP_TOKENS])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        save_tokenizer(tokenizer, folder)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            write_tensors(weights.tensors(design, tokenizer), folder)
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=2))
    except (OSError, SafetensorError, torch.OutOfMemoryError) as error:
        raise KilnError(f"cannot write the model to {folder}: {error}") from error
    finally:
        torch.cuda.empty_cache()


def write_tensors(named: weights.Named, folder: Path) -> None:
    """As shards and their index."""
    written = []
    for number, shard in enumerate(_shards(named), 1):
        path = folder / f"model-{number:05}"
        save_file(shard, path, {"format": "pt"})
        path.chmod(0o644)
        written.append((path, list(shard)))
    places: dict[str, str] = {}
    for path, names in written:
        final = path.rename(f"{path}-of-{len(written):05}.safetensors")
        places |= dict.fromkeys(names, final.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))


def _shards(named: weights.Named) -> Iterator[dict[str, torch.Tensor]]:
    """As in a real export, a shard may end in the middle of a layer."""
    shard: dict[str, torch.Tensor] = {}
    held = 0
    for name, tensor in named:
        if shard and held + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, held = {}, 0
        shard[name] = tensor.cpu()
        held += tensor.nbytes
    yield shard
