"""Run the parser that the profile selects, whole and streamed."""

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from tests.vllm.tool_calls.glm_output import TOOLS, Reply


class Reader:
    def __init__(self, tokenizer, tools=TOOLS, parser=None, template=None, **request):
        self.tokenizer = tokenizer
        self.template = template or {}
        self.parser = parser or ParserManager.get_parser("glm47", "glm45", enable_auto_tools=True)
        functions = [
            {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
            for name, properties in (tools or {}).items()
        ]
        self.request = ChatCompletionRequest(messages=[], tools=functions or None, **request)

    def _new(self):
        return self.parser(self.tokenizer, self.request.tools, chat_template_kwargs=self.template)

    def _last_token(self, finish):
        """The parser tells by it how the output ended."""
        text = {"stop": "<|observation|>", "length": "a", None: ""}[finish]
        return self.tokenizer.encode(text, add_special_tokens=False)

    def whole(self, text, finish="stop"):
        parser = self._new()
        reasoning, content, calls = parser.parse(text, self.request, True, self._last_token(finish))
        return Reply(reasoning or "", content or "", [(call.name, call.arguments) for call in calls or []])

    def streamed(self, text, size, finish="stop"):
        parser = self._new()
        reasoning, content, calls = "", "", []
        for start in range(0, len(text) or 1, size):
            last = start + size >= len(text)
            tokens = self._last_token(finish if last else None)
            delta = parser.parse_delta(text[start : start + size], tokens, self.request, finished=last)
            if delta is None:
                continue
            reasoning += delta.reasoning or ""
            content += delta.content or ""
            for call in delta.tool_calls:
                if call.function.name:
                    assert call.id and call.index == len(calls)
                    calls.append((call.function.name, ""))
                name, arguments = calls[call.index]
                calls[call.index] = name, arguments + (call.function.arguments or "")
        return Reply(reasoning, content, calls)

    def both(self, text, sizes=(1, 5, 1000), finish="stop"):
        """The reply, once it is known to be the same whole and at each chunk size."""
        reply = self.whole(text, finish)
        for size in sizes:
            assert self.streamed(text, size, finish) == reply, f"chunks of {size}"
        return reply
