"""Read each body before vLLM does: refuse one past the limits, and mend one that vLLM would refuse."""

import asyncio
import json
import traceback
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from kiln_vllm.features.request_bodies import history, limits
from kiln_vllm.features.request_bodies.limits import Refused
from kiln_vllm.upstream import get_route_path, translate_error_type

_LINGER_SECONDS = 5


def add_to(app: Any, model_config: Any) -> None:
    reads_media = model_config is None or model_config.supports_multimodal_inputs
    app.add_middleware(Bodies, max_mib=limits.max_mib(), reads_media=reads_media)


class Bodies:
    def __init__(self, app: Any, max_mib: int, reads_media: bool) -> None:
        self._app, self._max_mib, self._reads_media = app, max_mib, reads_media

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            body = await self._read(Request(scope, receive))
            if body and "json" in Headers(scope=scope).get("content-type", "").lower():
                body = self._mended(body, get_route_path(scope))
                MutableHeaders(scope=scope)["content-length"] = str(len(body))
        except ClientDisconnect:
            return
        except Refused as refusal:
            await _refuse(refusal, receive, send)
            return
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        async def send_with_no_501(message: dict[str, Any]) -> None:
            """That is vLLM's status for what the model cannot do, and clients would try again."""
            await send(message | {"status": 400} if message.get("status") == 501 else message)

        try:
            await self._app(scope, receive_again, send_with_no_501)
        except (AttributeError, LookupError) as error:
            # vLLM's own checks of a body run before its types are checked, and some take those for granted.
            calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            if "validate_python" not in calls:
                raise
            named = next(name for name in reversed(calls) if name.isidentifier())
            await _refuse(Refused(f"A field is malformed, so {named} failed: {error!r}."), receive, send)

    async def _read(self, request: Any) -> bytes:
        limits.check_size(int(request.headers.get("content-length", 0)), self._max_mib)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            limits.check_size(len(body), self._max_mib)
        return bytes(body)

    def _mended(self, body: bytes, path: str) -> bytes:
        """This runs in the event loop, so it uses the fastest reader that takes the body."""
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            if path == "/v1/completions" and limits.is_shallow(body) and body.isascii():
                # A raw prompt has nothing to mend, so its token numbers are only passed over.
                msgspec.json.decode(body, type=dict[str, msgspec.Raw])
                return body
            return msgspec.json.encode(self._mend(msgspec.json.decode(body), path))
        # Python's own reader also takes half of a surrogate pair, and NaN.
        try:
            data = json.loads(body.decode("utf-8-sig", "replace"))
        except RecursionError:
            raise Refused(f"In the body, {limits.TOO_DEEP}.") from None
        except ValueError as error:
            raise Refused(f"The body is not JSON: {error}.") from None
        text = json.dumps(self._mend(data, path), ensure_ascii=False)
        # Half of a surrogate pair becomes U+FFFD, as half of a UTF-8 character has.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()

    def _mend(self, data: Any, path: str) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise Refused("The body must be a JSON object.")
        limits.check_shape(data)
        history.mend(data, path, self._reads_media)
        return data


async def _refuse(refusal: Refused, receive: Any, send: Any) -> None:
    """In a form that OpenAI's clients and Anthropic's both read."""
    error = {"type": translate_error_type(refusal.status), "message": str(refusal), "code": refusal.status}
    reply = JSONResponse({"type": "error", "error": error}, refusal.status)
    await send({"type": "http.response.start", "status": refusal.status, "headers": reply.raw_headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    # A client that is still sending would see its connection reset, and never read the reply.
    if refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_discard(receive), _LINGER_SECONDS)
    await send({"type": "http.response.body"})


async def _discard(receive: Any) -> None:
    while (await receive()).get("more_body"):
        pass
