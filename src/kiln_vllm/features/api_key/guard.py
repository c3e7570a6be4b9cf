"""The guard of the server's key. A route is closed unless it is named here."""

from collections.abc import Awaitable
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from kiln_vllm.upstream import AuthenticationMiddleware, get_route_path

OPEN = ("/health", "/ping", "/metrics")


class Guard(AuthenticationMiddleware):
    def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> Awaitable[None]:
        if scope["type"] == "lifespan" or self._admits(scope):
            return self.app(scope, receive, send)
        return JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)

    def _admits(self, scope: dict[str, Any]) -> bool:
        headers = Headers(scope=scope)
        # A browser sends no key with its preflight, which the CORS middleware answers before any route.
        is_preflight = scope.get("method") == "OPTIONS" and all(
            name in headers for name in ("origin", "access-control-request-method")
        )
        return (
            is_preflight
            or get_route_path(scope) in OPEN
            or self.verify_token(headers)
            or self.verify_token({"Authorization": f"Bearer {headers.get('x-api-key', '')}"})
        )
