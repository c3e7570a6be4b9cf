"""The time to a turn's first token after a long, cached history, and how long the turn stalls another stream.

The turn goes through each API with tools, and as token numbers. The arms take turns, and each figure is a
median. The ratios are against the first arm. On the hollow GPU all of it is the host's time.
"""

import argparse
import itertools
import json
import os
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from decode import report
from decode.histories import History, Turn
from decode.options import positive, servers_of
from decode.server import TIMEOUT_S, BenchmarkError

NUMBERS = "numbers"
# Each way's route, its field for the reply's length, and what the line of its first token holds.
WAYS = {
    NUMBERS: ("/v1/completions", "max_tokens", b'"choices"'),
    "chat": ("/v1/chat/completions", "max_tokens", b'"choices"'),
    "responses": ("/v1/responses", "max_output_tokens", b"response.output_item.added"),
    "messages": ("/v1/messages", "max_tokens", b"message_start"),
}
# In tokens. Real agents have about 20 tools, and add about 1,000 tokens with each call and its result.
TOOLS, DESCRIPTION, THOUGHT, ARGUMENT, RESULT = 20, 250, 120, 80, 800


def ask(server, path, body):
    with server.sending(path, body) as connection:
        return json.loads(server.read(connection))


class Writer:
    """Python's own library, cut to length by the server's tokenizer."""

    def __init__(self, server):
        self._server = server
        files = itertools.cycle(sorted(Path(os.__file__).parent.glob("[a-z]*.py")))
        texts = (file.read_text(encoding="utf-8")[:50_000] for file in files)
        self._tokens = (
            token for text in texts for token in ask(server, "/tokenize", {"prompt": text})["tokens"]
        )
        self._calls = itertools.count()

    def tokens(self, count):
        return list(itertools.islice(self._tokens, count))

    def text(self, count):
        return ask(self._server, "/detokenize", {"tokens": self.tokens(count)})["prompt"]

    def turn(self, count):
        name = f"call_{next(self._calls)}"
        arguments = {"path": name, "text": self.text(ARGUMENT), "limit": 100}
        return Turn(name, self.text(THOUGHT), arguments, self.text(max(count - THOUGHT - ARGUMENT, 1)))

    def history(self, count):
        """With its tokens, of which it has at least `count`."""
        run = uuid.uuid4().hex[:8]  # or the server would have an earlier run's turns in its cache
        tools = {f"tool_{n}": f"{run} {self.text(DESCRIPTION)}" for n in range(TOOLS)}
        history = History(tools, self.text(RESULT), [])
        size = THOUGHT + ARGUMENT + RESULT
        while (lack := count - len(tokens := ask(self._server, "/tokenize", history.chat())["tokens"])) > 0:
            history.turns.extend(self.turn(size) for _ in range(lack // (2 * size) + 1))
        return history, tokens


@contextmanager
def streamed(server, path, data):
    with server.sending(path, data) as connection:
        response = connection.getresponse()
        if response.status != 200:
            raise BenchmarkError(f"{server.name} answered HTTP {response.status}: {response.read(500)!r}")
        yield response


def first_token(server, way, body):
    """When the request began to leave, and when its first token came."""
    path, length, sign = WAYS[way]
    data = json.dumps(body | {"model": server.model(), length: 1, "stream": True}).encode()
    start = time.monotonic()
    with streamed(server, path, data) as response:
        next((line for line in response if sign in line), None)
        end = time.monotonic()
        response.read()
    return start, end


@contextmanager
def another_stream(server):
    """The times at which its tokens come."""
    times, begun, is_done = [], threading.Event(), False
    body = {"prompt": "hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}

    def listen(response):
        while response.readline() and not is_done:
            times.append(time.monotonic())
            begun.set()

    with streamed(server, WAYS[NUMBERS][0], body) as response:
        (listener := threading.Thread(target=listen, args=[response])).start()
        try:
            begun.wait(TIMEOUT_S)
            yield times
        finally:
            is_done = True
            listener.join()


def alone(server, way, body):
    start, end = first_token(server, way, body)
    return end - start


def stall(server, way, body):
    with another_stream(server) as times:
        start, end = first_token(server, way, body)
    return max(
        after - before for before, after in itertools.pairwise(times) if after > start and before < end
    )


def measure(servers, ways, cached, sizes, rounds):
    """Seconds in each round, by figure, then by way and new tokens, then by arm."""
    writer = Writer(servers[0])
    history, tokens = writer.history(cached)

    def body(way, new):
        """No two turns have the same text, so nothing of a turn is cached."""
        if way == NUMBERS:
            return {"prompt": tokens + writer.tokens(new)}
        return getattr(replace(history, turns=[*history.turns, writer.turn(new)]), way)()

    for server, way in itertools.product(servers, ways):
        first_token(server, way, body(way, sizes[0]))
    found = {}
    for _, figure, new, way in itertools.product(range(rounds), (alone, stall), sizes, ways):
        turn = body(way, new)
        for server in servers:
            row = found.setdefault(figure, {}).setdefault(f"{way}, {new} new", {})
            row.setdefault(server.name, []).append(figure(server, way, turn))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="+", metavar="NAME=URL", help="as in stock=http://127.0.0.1:8000")
    parser.add_argument("--cached", type=positive(int), default=100_000, help="tokens of history")
    parser.add_argument("--new", type=positive(int), nargs="+", default=[700, 8000], help="tokens in a turn")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rounds", type=positive(int), default=7)
    args = parser.parse_args()
    servers = servers_of(parser, args.arms)
    try:
        found = measure(servers, args.ways, args.cached, args.new, args.rounds)
    except BenchmarkError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    names = [server.name for server in servers]
    for figure, title in ((alone, "First token"), (stall, "Longest stall of another stream")):
        rows = {
            turn: [report.speed(seconds[name], seconds[names[0]]) for name in names]
            for turn, seconds in found[figure].items()
        }
        print(report.table(f"{title} in seconds, and speed over {names[0]}", names, rows, kind="turn"))


if __name__ == "__main__":
    main()
