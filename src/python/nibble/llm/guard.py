"""What a request must pass before the server reads it."""

import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibble.llm.replies import failure


def refusal(status: int, message: str, code: str, headers: dict[str, str] | None = None) -> JSONResponse:
    # A message may quote the request, lone surrogates and all.
    return JSONResponse(failure(message.encode(errors="replace").decode(), code, status), status, headers)


def too_large(most_bytes: int, picture_bytes: int) -> HTTPException:
    besides = f", with pictures of up to {picture_bytes} bytes besides" if picture_bytes else ""
    return HTTPException(413, f"the request is larger than the limit of {most_bytes} bytes{besides}")


@dataclass
class Guard:
    """Asks for the API key on every route but /health, and stops reading a body that grows too large."""

    app: ASGIApp
    api_key: str | None
    most_bytes: int
    picture_bytes: int = 0
    """A chat may have pictures of this size besides."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self.api_key and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                reply = refusal(
                    401, "the API key is missing or wrong", "invalid_api_key", {"WWW-Authenticate": "Bearer"}
                )
                return await reply(scope, receive, send)
        size = 0
        # Base64 makes four characters of three bytes, and escaped slashes and line breaks add some.
        for_pictures = self.picture_bytes * 3 // 2 if scope.get("path") == "/v1/chat/completions" else 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self.most_bytes + for_pictures:
                raise too_large(self.most_bytes, self.picture_bytes if for_pictures else 0)
            return message

        await self.app(scope, receive_within_limit, send)
