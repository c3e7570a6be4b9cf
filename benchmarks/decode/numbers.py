"""The traces' chats as token numbers: the very tokens that the server makes of each chat."""

import functools

from kiln.gate.measure.api import COMPLETIONS
from kiln.gate.measure.traces.history import WORD, WORDS, Part, Reply, chat
from kiln.gate.measure.traces.player import Form

from .server import BenchmarkError

TASK, THOUGHT, RESULT = WORDS[-3:]


def as_numbers(api, model):
    def tokenize(body):
        reply = api.call("/tokenize", {"model": model, **body})
        if "tokens" not in reply.json():
            raise BenchmarkError(f"token numbers need /tokenize, which gives {reply.describe()}")
        return list(map(str, reply.json()["tokens"]))

    tokens = tokenize({"prompt": "".join(WORDS), "add_special_tokens": False})
    if len(tokens) != len(WORDS):
        raise BenchmarkError("token numbers need the small GLM's tokenizer")
    number = dict(zip(WORDS, tokens, strict=True))

    # What the template puts around the texts.
    marked = ",".join(["", *tokenize(chat([Part(Reply(), TASK), Part(Reply(THOUGHT), RESULT)])), ""])
    around = []
    for mark in (TASK, THOUGHT, RESULT):
        before, found, marked = marked.partition(f",{number[mark]},")
        if not found:
            raise BenchmarkError("token numbers need a template that keeps a reply's thinking")
        around.append(before.strip(","))
        marked = f",{marked}"
    opening, after_task, after_thought, after_result = *around, marked.strip(",")

    @functools.cache  # a history is written once, and not in every turn
    def numbers(text):
        return ",".join(number.get(text[at : at + WORD], tokens[0]) for at in range(0, len(text), WORD))

    def fields(parts):
        pieces = [opening, numbers(parts[0].text), after_task]
        for part in parts[1:]:
            pieces += [numbers(part.reply.thought), after_thought, numbers(part.text), after_result]
        return f'{{"prompt": [{",".join(filter(None, pieces))}]}}'

    return Form(COMPLETIONS, fields)
