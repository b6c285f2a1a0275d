"""Handles what HTTP lets a client send to any route, so that the routes need not know of it."""

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.key_guard import MODEL_PATHS
from pdserve.router.api.sending.connection import DIRECT_SEND
from pdserve.router.http.body_decoding import codings_in, decode_body
from pdserve.router.http.paths import PAGES_WITH_SLASH


class HttpSemantics:
    """The outermost ASGI application. A stream's chunks pass through none of its code."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The server keeps the original scope. It therefore still knows to send no body in answer to HEAD.
        scope = {**scope, DIRECT_SEND: send}
        if scope["method"] == "HEAD":
            scope["method"] = "GET"
        headers = Headers(raw=scope["headers"])
        if "expect" in headers:
            expectation = _Expectation(receive, send)
            receive = expectation.receive
            send = expectation.send
        if response := _answer_from_head(scope, headers):
            return await response(scope, receive, send)
        if scope["method"] == "POST" and scope["path"].startswith(MODEL_PATHS):
            receive = decode_body(receive, headers)
        return await self._app(scope, receive, send)


def _answer_from_head(scope: Scope, headers: Headers) -> Response | None:
    """Returns the response to a request that no route needs to see."""
    path = scope["path"]
    if headers.get("expect", "").lower() not in ("", "100-continue"):
        return ApiError(417, "the only expectation that is supported is Expect: 100-continue").response(path)
    if codings_in(headers, "transfer-encoding") not in ([], ["chunked"]):
        return ApiError(501, "the only Transfer-Encoding that is supported is chunked").response(path)
    if scope["method"] == "POST" and not path.startswith(MODEL_PATHS) and codings_in(headers, "content-encoding"):
        # These routes read their body before they check a token, so a stranger could make them decompress it.
        accepted = {"Accept-Encoding": "identity"}
        return ApiError(415, "this route takes no Content-Encoding", headers=accepted).response(path)
    if scope["method"] == "OPTIONS" and path == "*":
        return Response(headers={"Allow": "GET, HEAD, POST, DELETE, OPTIONS"})
    if path in PAGES_WITH_SLASH:
        # A relative location is right under any prefix, including one that a proxy has removed.
        return Response(status_code=308, headers={"Location": f"..{path.removesuffix('/')}"})
    return None


class _Expectation:
    """Closes the connection if a request with `Expect` is answered before its body was asked for.

    The client may then never send that body, and its next request would be taken for it.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._has_asked_for_body = False

    async def receive(self) -> Message:
        self._has_asked_for_body = True
        return await self._receive()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self._has_asked_for_body:
            message["headers"] = [*message["headers"], (b"connection", b"close")]
        await self._send(message)
