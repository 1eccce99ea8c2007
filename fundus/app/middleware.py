"""ASGI middleware that validates the token and content length before a request's body is read."""

import secrets
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_BYTES = 100_000_000
_MAX_REQUEST_BYTES = 100_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # keeps photographs out of the browser's disk cache
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class RequestValidationMiddleware:
    app: ASGIApp
    tokens: dict[str, str]  # by person

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        error = self._validate_request(Request(scope)) if scope["type"] == "http" else None
        handler = self.app
        if error:
            status_code, detail = error
            handler = JSONResponse({"detail": detail}, status_code)
        await handler(scope, receive, send_with_headers)

    def _validate_request(self, request: Request) -> tuple[int, str] | None:
        """Set `request.state.person`. Return (status code, message) for an invalid request, else None."""
        headers = request.headers
        bearer_token = headers.get("authorization", "").rpartition(" ")[2]
        credential = (bearer_token or request.query_params.get("token", "")).encode()
        people = [name for name, token in self.tokens.items() if secrets.compare_digest(token.encode(), credential)]
        if not people:
            return 401, "The token is missing or invalid. Open the URL that fundus serve printed for you."
        request.state.person = people[0]
        if "transfer-encoding" in headers:
            return 411, "The Content-Length header is required."
        max_bytes = MAX_UPLOAD_BYTES if request.scope["path"] in ("/predict", "/photographs") else _MAX_REQUEST_BYTES
        if int(headers.get("content-length", 0)) > max_bytes:
            return 413, f"Too large: the limit is {max_bytes / 1e6:g} MB."
        return None
