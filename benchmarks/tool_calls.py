"""Time to stream one long argument through kiln's parser and upstream's, and what the wider grammar costs.

It needs the image's vLLM, and no GPU. See docs/operate/tool-calls.md for the command.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xgrammar
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tokenizers import get_tokenizer

from kiln.system.text import table
from kiln_vllm.small_glm.tokenizer import build_tokenizer, save_tokenizer
from tests.vllm.tool_calls.glm_output import render

SIZES = (100_000, 1_000_000)
TOKENS_A_STEP = 4
VOCABULARY = 154_880
LINEAR = 2.0
"""A byte of the long argument may take this many times as long as a byte of the short one."""

LINE = 'if (a < b) { puts("less\\n"); }\n'
ARGUMENTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "source code": lambda size: {"text": LINE * (size // len(LINE))},
    "an array": lambda size: {"lines": [LINE] * (size // (len(json.dumps(LINE)) + 2))},
    "text with tags": lambda size: {"text": (LINE + "<think> </arg_value> ") * (size // (len(LINE) + 21))},
}
PROPERTIES = {"text": {"type": "string"}, "lines": {"type": "array"}, "path": {"type": "string"}}


def new_request(tools: int = 1) -> Any:
    functions = [{"name": f"write{n}", "parameters": {"properties": PROPERTIES}} for n in range(tools)]
    return ChatCompletionRequest(messages=[], tools=[{"type": "function", "function": f} for f in functions])


def stream(parser_class: type, tokenizer: Any, arguments: dict[str, Any]) -> tuple[float, bool]:
    """CPU seconds, and whether the arguments arrived as they were written."""
    tokens = tokenizer.encode("ok</think>" + render("write0", arguments), add_special_tokens=False)
    steps = [tokens[at : at + TOKENS_A_STEP] for at in range(0, len(tokens), TOKENS_A_STEP)]
    texts = [tokenizer.decode(step) for step in steps]
    request = new_request()
    parser, parts = parser_class(tokenizer, request.tools), []
    start = time.process_time()
    for text, step in zip(texts, steps, strict=True):
        if delta := parser.parse_delta(text, step, request, finished=step is steps[-1]):
            parts += (call.function.arguments or "" for call in delta.tool_calls)
    return time.process_time() - start, "".join(parts) == json.dumps(arguments)


def constrain(parser_class: type, tokenizer: Any) -> tuple[float, float]:
    """CPU seconds to compile the grammar of 20 tools, and for each token of a call under it."""
    request = new_request(tools=20)
    grammar = parser_class(tokenizer, request.tools).adjust_request(request).structured_outputs.structural_tag
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    tokens = tokenizer.encode(render("write0", {"path": "a.c", "text": LINE * 100}), add_special_tokens=False)
    mask = xgrammar.allocate_token_bitmask(1, info.vocab_size)
    start = time.process_time()
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_structural_tag(grammar))
    compiled = time.process_time()
    for token in tokens:
        matcher.fill_next_token_bitmask(mask)
        if not matcher.accept_token(token):
            raise SystemExit("the grammar refuses a well-formed call")
    return compiled - start, (time.process_time() - compiled) / len(tokens)


def main() -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--tokenizer", help="a GLM checkpoint's folder; by default, the tests' made-up one")
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := options.parse_args().tokenizer):
            save_tokenizer(build_tokenizer(VOCABULARY), Path(folder := scratch))
        tokenizer = get_tokenizer(folder)
    ours = ParserManager.get_parser("glm47", "glm45", enable_auto_tools=True)
    parts = {name: getattr(ours, name) for name in ("reasoning_parser_cls", "tool_parser_cls")}
    parsers = {"kiln": ours, "upstream": type("Upstream", (DelegatingParser,), parts)}

    rows, passed = [("argument", "parser", "100 kB", "1 MB", "growth")], True
    for kind, arguments in ARGUMENTS.items():
        for name, parser in parsers.items():
            short, whole = stream(parser, tokenizer, arguments(SIZES[0]))
            long, whole = stream(parser, tokenizer, arguments(SIZES[1])) if whole else (0, False)
            times = (f"{long:.2f} s", f"{long / short:.1f}x") if whole else ("misread", "")
            rows.append((kind, name, f"{short:.2f} s", *times))
            passed &= parser is not ours or (whole and long / short <= LINEAR * SIZES[1] / SIZES[0])
    table(rows)
    for name, parser in parsers.items():
        compiling, each = constrain(parser, tokenizer)
        print(f"{name}'s grammar: {compiling:.2f} s to compile, {each * 1e6:.0f} us a token")
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
