"""SmolLM2-135M-Instruct as a folder that llama.cpp can serve and `vllm bench serve` can tokenize with.

Its makers publish safetensors only, and conda-forge's llama.cpp comes without the converter.
"""

import hashlib
import json
import shutil
import struct

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from kiln.system import locks

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"


def prepare(folder):
    """Fill `folder` with model.gguf and the tokenizer's files, unless an earlier run has."""
    with locks.held(folder.with_suffix(".lock"), "preparing the tests' model", timeout=None):
        if not (folder / "model.gguf").exists():
            _convert(folder)
    return folder


def _convert(folder):
    snapshot_download(
        REPOSITORY, revision=REVISION, local_dir=folder, allow_patterns=["*.json", "model.safetensors"]
    )
    weights = (folder / "model.safetensors").read_bytes()
    assert hashlib.sha256(weights).hexdigest() == WEIGHTS_SHA256, f"{REPOSITORY} has other weights"
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(folder / "model.partial", "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, json.loads((folder / "tokenizer.json").read_text()), config)
    _add_tensors(writer, weights, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (folder / "model.safetensors").unlink()
    shutil.move(folder / "model.partial", folder / "model.gguf")


def _add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, tokenizer, config):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _add_tensors(writer, weights, config):
    (size,) = struct.unpack_from("<Q", weights)
    header = json.loads(weights[8 : 8 + size])
    header.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        bfloat16 = np.frombuffer(weights, "<u2", (end - start) // 2, 8 + size + start)
        tensor = (bfloat16.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates a head's two halves against each other, llama.cpp its neighbours.
            tensor = tensor.reshape(-1, 2, head // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(tensor, kind), raw_dtype=kind)
