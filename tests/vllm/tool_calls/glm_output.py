"""Write calls as GLM's chat template does, and read output with the scanner alone, which needs no vLLM."""

import json
from typing import NamedTuple

from kiln_vllm.features.tool_calls.markup import Ending
from kiln_vllm.features.tool_calls.scanner import Scanner

TOOLS = {
    "bash": {"command": {"type": "string"}, "timeout": {"type": "integer"}},
    "write": {"path": {"type": "string"}, "text": {"type": "string"}, "modes": {"type": "array"}},
    # With "write", this makes "write_path" read in two ways.
    "write_": {"path": {"type": "string"}, "_path": {"type": "string"}},
    "now": {},
}
SCHEMAS = {name: {"properties": properties} for name, properties in TOOLS.items()}
TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
CALL_TAGS = TAGS[2:]


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]

    @property
    def decoded(self):
        return [(name, json.loads(arguments, parse_constant=_refuse)) for name, arguments in self.calls]


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def render(name, arguments):
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{written(v)}</arg_value>" for key, v in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def written(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def scan(text, schemas=SCHEMAS, sizes=(1, 7), finish="stop", **options):
    """The reply, once it is known to be the same whole and at each chunk size."""
    ending = {"stop": Ending.FINISHED, "length": Ending.CUT_OFF, None: Ending.UNKNOWN}[finish]

    def in_chunks(size):
        scanner = Scanner(schemas, special_tokens=["<|user|>", "<|observation|>"], **options)
        texts, calls = {"reasoning": "", "content": ""}, []
        for start in range(0, len(text) or 1, size):
            last = start + size >= len(text)
            for kind, part in scanner.feed(text[start : start + size], ending if last else None):
                if kind == "name":
                    calls.append((part, ""))
                elif kind == "arguments":
                    calls[-1] = calls[-1][0], calls[-1][1] + part
                else:
                    texts[kind] += part
        return Reply(**texts, calls=calls)

    reply = in_chunks(len(text) or 1)
    for size in sizes:
        assert in_chunks(size) == reply, f"chunks of {size} of {text!r}"
    return reply
