"""Turn what vLLM would refuse or drop in a conversation into text.

The model gets the text where there is some, and otherwise a line that says what it cannot read. No URL is
fetched. The body has not been validated yet, so whatever is malformed is left for vLLM to name.
"""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class _Api:
    text: str
    """The type of a part that holds text."""
    readable: tuple[str, ...]


_OPENAI = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference", "prompt_embeds")
_CHAT, _RESPONSES = _Api("text", _OPENAI), _Api("input_text", _OPENAI)
_TOOL_BLOCKS = ("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal")
_MESSAGES = _Api("text", ("text", "thinking", "redacted_thinking", *_TOOL_BLOCKS))
_MEDIA = re.compile("image|audio|video")
# Items of tools that OpenAI's servers run, from a conversation that began there.
_HOSTED_ITEM = re.compile(
    r"(web_search|file_search|computer|code_interpreter|image_generation|local_shell|shell|apply_patch)"
    r"_call(_output)?|mcp_\w+|compaction"
)
_TEXT_FILE = re.compile(r"text/|application/(json|xml|x-yaml|yaml)\b")


def mend(body: Json, path: str, reads_media: bool) -> None:
    if path.startswith("/v1/responses"):
        _mend_items(body.get("input"), reads_media)
    elif path.startswith("/v1/messages"):
        _mend_parts(body.get("system"), _MESSAGES, reads_media=False)
        for message in _objects(body.get("messages")):
            _mend_parts(message.get("content"), _MESSAGES, reads_media)
        for tool in _objects(body.get("tools")):
            if tool.get("defer_loading") and tool.get("input_schema") is None:
                tool["input_schema"] = {}
    elif path.startswith(("/v1/chat/", "/invocations", "/tokenize")):
        for message in _objects(body.get("messages")):
            _mend_parts(message.get("content"), _CHAT, reads_media)


def _objects(value: Any) -> Iterator[Json]:
    """Those of an array, or of a batch's array of arrays."""
    for each in value if isinstance(value, list) else ():
        if isinstance(each, dict):
            yield each
        else:
            yield from _objects(each)


def _mend_items(items: Any, reads_media: bool) -> None:
    for item in _objects(items):
        kind = str(item.get("type", "message"))
        if kind == "reasoning":
            item.pop("encrypted_content", None)  # only the server that wrote it has the key
        elif _HOSTED_ITEM.fullmatch(kind):
            _replace(item, role="assistant", content=_cannot_read(kind))
        elif kind in ("message", "function_call_output", "custom_tool_call_output"):
            _mend_parts(item.get("content" if kind == "message" else "output"), _RESPONSES, reads_media)


def _mend_parts(parts: Any, api: _Api, reads_media: bool) -> None:
    for part in _objects(parts):
        # vLLM takes a part of media with no type, by its one key.
        kind = str(part.get("type") or next(filter(_MEDIA.search, part), "text"))
        if kind == "tool_result" and api is _MESSAGES:
            _mend_parts(part.get("content"), api, reads_media)
        elif kind not in api.readable and not (reads_media and _MEDIA.search(kind)):
            _replace(part, type=api.text, text=_as_text(part, kind))


def _replace(old: Json, **new: str) -> None:
    old.clear()
    old.update(new)


def _as_text(part: Json, kind: str) -> str:
    """A document, a file or a search result goes under its title."""
    inner = next((each for key in ("source", "file") if isinstance(each := part.get(key), dict)), part)
    titles = (part.get("title"), inner.get("filename"), part.get("source"), part.get("context"))
    lines = [each for each in titles if isinstance(each, str) and each]
    text = _text_in(inner)
    return "\n".join([*lines, _cannot_read(kind) if text is None else text])


def _text_in(source: Json) -> str | None:
    data, content = source.get("data"), source.get("content")
    if source.get("type") == "text" and isinstance(data, str):
        return data
    if isinstance(text := source.get("text", content), str):
        return text
    if blocks := list(_objects([content])):
        return "\n".join(_as_text(block, str(block.get("type"))) for block in blocks)
    media_type = source.get("media_type")
    if isinstance(url := source.get("file_data"), str):
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
    if not (isinstance(data, str) and _TEXT_FILE.match(str(media_type))):
        return None
    try:
        return base64.b64decode(data).decode("utf-8-sig", "replace")
    except ValueError:
        return None


def _cannot_read(kind: str) -> str:
    name = re.sub(r"^input_|_url$|\W", "", kind)[:40].replace("_", " ")
    return f"[This model cannot read the {name} that was here.]"
