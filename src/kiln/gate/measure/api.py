"""A small client for the OpenAI-compatible routes."""

import contextlib
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import urlsplit

from kiln.formats.secrets import api_key
from kiln.gate import nesting

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_MOST_BYTES = 256 << 20
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Reply:
    status: int  # 0: no whole answer came, and `text` is the name of the fault
    text: str
    seconds: float

    def json(self) -> dict[str, Any]:
        return json_object(self.text)

    def message(self) -> dict[str, Any] | None:
        """The assistant's message of a good chat reply."""
        match self.json() if self.status == 200 else None:
            case {"choices": [{"message": dict(message)}, *_]}:
                return message
        return None

    def describe(self) -> str:
        return f"HTTP {self.status}: {self.text[:300]}" if self.status else f"no answer ({self.text})"


def json_object(text: str) -> dict[str, Any]:
    try:
        value = nesting.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


@dataclass(frozen=True)
class Api:
    url: str
    timeout: float = 30  # for a whole call

    @contextlib.contextmanager
    def response(self, route: str, data: bytes | None) -> Iterator[http.client.HTTPResponse]:
        """GET, or POST `data`. It follows no proxy and no redirect: only the named server may answer."""
        parts, deadline = urlsplit(self.url), time.monotonic() + self.timeout
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        if api_key():
            headers["Authorization"] = f"Bearer {api_key()}"
        with contextlib.closing(kind(parts.netloc, timeout=self.timeout)) as connection:
            connection.connect()
            with _cut_off(connection.sock, deadline):
                connection.request("POST" if data else "GET", parts.path.rstrip("/") + route, data, headers)
                with connection.getresponse() as response:
                    yield response

    def call(self, route: str, body: dict[str, Any] | None = None) -> Reply:
        began = time.monotonic()
        try:
            with self.response(route, None if body is None else json.dumps(body).encode()) as response:
                status, text = response.status, _read(response)
        except (OSError, http.client.HTTPException) as error:
            status, text = 0, type(error).__name__
        return Reply(status, text, time.monotonic() - began)

    def health(self) -> int:
        return Api(self.url).call("/health").status


class ReplyTooLong(http.client.HTTPException):
    """It would fill the memory before the time-out ended it."""


def _read(response: http.client.HTTPResponse) -> str:
    data = bytearray()
    while piece := response.read(1 << 16):
        data += piece
        if len(data) > _MOST_BYTES:
            raise ReplyTooLong
    if response.length:
        raise http.client.IncompleteRead(b"", response.length)
    return data.decode(errors="replace")


@contextlib.contextmanager
def _cut_off(connected: socket.socket, deadline: float) -> Iterator[None]:
    """A socket's own time-out is for each read, and never ends a reply that drips."""
    late = threading.Event()

    def cut() -> None:
        late.set()
        with contextlib.suppress(OSError):
            socket.socket.shutdown(connected, socket.SHUT_RDWR)  # beneath TLS, which is busy reading

    timer = threading.Timer(deadline - time.monotonic(), cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if late.is_set():  # to the reader, the cut may have looked like the reply's end
            raise TimeoutError


def in_streams(work: Callable[[_Item], _Result], items: Sequence[_Item], streams: int) -> list[_Result]:
    """`work` on each item, begun in order, so many at a time.

    A pool's threads are daemons, where an executor's would make Ctrl-C wait for every open request.
    """
    with ThreadPool(min(streams, len(items))) as pool:
        return list(pool.imap(work, items))
