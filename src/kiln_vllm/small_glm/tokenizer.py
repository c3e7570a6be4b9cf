"""A byte-level tokenizer of made-up words, with GLM's tags for turns, thinking and tool calls."""

import json
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kiln_vllm.small_glm.chat_template import CHAT_TEMPLATE
from kiln_vllm.small_glm.design import CONTEXT

STOP_TOKENS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
SINK_TOKEN = "[gMASK]"  # every chat begins with it
CONTROL_TOKENS = [*STOP_TOKENS, "<|system|>", "<|assistant|>", SINK_TOKEN, "<sop>", "<eop>"]
CONTROL_TOKENS += ["[MASK]", "[sMASK]", "<|begin_of_image|>", "<|end_of_image|>"]
# As in GLM, these are not special tokens: they survive decoding, so that the parsers see them.
_PAIRS = ("think", "tool_call", "tool_response", "arg_key", "arg_value")
TAGS = [*(f"<{slash}{name}>" for name in _PAIRS for slash in ("", "/")), "<|image|>"]

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
SPACE = "Ġ"  # a space, in the byte-level alphabet
# Each of these is one token wherever it stands. Others merge with their neighbours in a text.
WHOLE_WORDS = ["".join(letters) for letters in product(SPACE, ascii_lowercase, ascii_lowercase)]


def words() -> Iterator[str]:
    """Every string of letters, shortest first, so that each is an earlier token plus one letter."""
    for length in range(2, 5):
        for letters in product(SPACE + ascii_lowercase, *[ascii_lowercase] * (length - 1)):
            yield "".join(letters)


def build_tokenizer(size: int) -> Tokenizer:
    merged = list(islice(words(), size - len(BYTES) - len(CONTROL_TOKENS) - len(TAGS)))
    vocabulary = {token: number for number, token in enumerate(BYTES + merged)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens(TAGS)
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": STOP_TOKENS[0],
        "pad_token": STOP_TOKENS[0],
        "model_max_length": CONTEXT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
