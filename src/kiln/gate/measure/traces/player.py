"""Plays a sample of the traces against one server."""

import json
import math
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kiln.deploy.waiting import ServerFailure
from kiln.gate.measure import stream
from kiln.gate.measure.api import CHAT, Api
from kiln.gate.measure.traces.history import WORDS, Costs, History, Part, Reply, chat, words
from kiln.gate.measure.traces.lengths import Agent, Turn


class Call(stream.Call):
    asked_tokens: int
    paused_s: float
    seconds: float


class Form(NamedTuple):
    """How a history is sent: its route, and what writes its fields as a JSON object."""

    route: str
    fields: Callable[[list[Part]], str]


AS_CHAT = Form(CHAT, lambda parts: json.dumps(chat(parts)))


class Player:
    def __init__(self, api: Api, model: str, agents: Sequence[Agent]) -> None:
        self.api, self.model, self.agents = api, model, agents
        self.costs = self._costs()
        # Each player has its own words, since a server's cache may outlive the server.
        self._salt = uuid.uuid4().hex

    def _costs(self) -> Costs:
        """By the server's own counts, so that any template and tokenizer give the traces' lengths."""

        def count(*texts: str) -> int:
            body = chat([Part(Reply(), text) for text in texts]) | {"model": self.model, "max_tokens": 1}
            match (reply := self.api.call(CHAT, body)).json():
                case {"usage": {"prompt_tokens": int(tokens)}}:
                    return tokens
            raise ServerFailure(f"a chat with tools gives no count of its tokens: {reply.describe()}")

        one = count(WORDS[0])
        word = (count(WORDS[0] + "".join(WORDS)) - one) / len(WORDS)
        if word <= 0:
            raise ServerFailure("the server counts no more tokens for a longer chat")
        return Costs(round(one - word), round(count(WORDS[0], WORDS[0]) - one - word), word)

    def _history(self, number: int) -> History:
        """The same in each of this player's runs."""
        history, draw, reply = History(self.costs), random.Random(f"{self._salt} {number}"), Reply()
        for turn in self.agents[number].past:
            history.advance(turn, reply, self._filler(draw, turn))
            reply = self._made_up(draw, turn)
        return history

    def _filler(self, draw: random.Random, turn: Turn) -> str:
        return words(draw, math.ceil(turn.new / self.costs.word) + 1)

    def _made_up(self, draw: random.Random, turn: Turn) -> Reply:
        return Reply(words(draw, round(turn.reply / self.costs.word)), "", turn.reply)

    def fill(self) -> stream.Played:
        """Put the histories in the server's cache."""
        histories = [self._history(number) for number in range(len(self.agents))]
        return stream.play(lambda n: [self._ask(n, histories[n], 1, AS_CHAT)[0]], len(self.agents))

    def play(
        self,
        seed: str,
        *,
        pauses: float = 0,
        form: Form = AS_CHAT,
        longest_reply: int | None = None,
        limit_s: float = math.inf,
    ) -> stream.Played:
        """Take the turns, with their pauses times `pauses`, and begin none after `limit_s`.

        The seed picks the new text. So with a new one, a run finds the histories in the cache and no more.
        """
        # Before the clock starts, since one thread's work holds up the others'.
        prepared = []
        for number, agent in enumerate(self.agents):
            history, draw = self._history(number), random.Random(f"{self._salt} {seed} {number}")
            form.fields(history.parts)
            fillers = [self._filler(draw, turn) for turn in agent.turns]
            prepared.append((history, self._made_up(draw, agent.past[-1]), fillers))
        end = time.monotonic() + limit_s

        def converse(number: int) -> Iterator[Call]:
            history, reply, fillers = prepared[number]
            for turn, filler in zip(self.agents[number].turns, fillers, strict=True):
                if time.monotonic() + pauses * turn.pause_s > end:
                    break
                time.sleep(pauses * turn.pause_s)
                history.advance(turn, reply, filler)
                call, reply = self._ask(number, history, min(turn.reply, longest_reply or turn.reply), form)
                call["paused_s"] = pauses * turn.pause_s
                yield call

        return stream.play(converse, len(self.agents))

    def _ask(self, number: int, history: History, tokens: int, form: Form) -> tuple[Call, Reply]:
        settings = {"model": self.model, "max_tokens": tokens, "temperature": 1.0, "top_p": 0.95}
        settings |= stream.STREAMED
        body = f"{form.fields(history.parts).removesuffix('}')}, {json.dumps(settings).removeprefix('{')}"
        began = time.monotonic()
        timing, said = stream.complete(self.api, form.route, body.encode(), number)
        call = Call(**timing, asked_tokens=tokens, paused_s=0, seconds=time.monotonic() - began)
        history.tokens = timing["prompt_tokens"] or history.tokens
        answer = "".join(text for field, text in said if field == "content")
        thought = "".join(text for field, text in said if field != "content")
        return call, Reply(thought, answer, timing["output_tokens"] or 0)
