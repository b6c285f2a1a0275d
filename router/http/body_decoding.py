"""Turns the body of a request to the model into plain UTF-8, as the application reads it.

Nothing is decoded before the application asks for it. So only an admitted request is decompressed, the body limit and
the key's memory count the decompressed bytes, and a failure gets the error shape of its route.
"""

import asyncio
import codecs
import re
import zlib

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from pdserve.router.api.errors import ApiError
from pdserve.router.api.limits import MAX_BODY_BYTES

_GZIP_WBITS = 16 + zlib.MAX_WBITS
_WBITS_BY_CODING = {"gzip": _GZIP_WBITS, "x-gzip": _GZIP_WBITS, "deflate": zlib.MAX_WBITS}
_MAX_PIECE_BYTES = 2**16
# Input can be slow to decompress and yet give no output. This much of the slowest kind takes about a millisecond.
_MAX_INPUT_SLICE_BYTES = 2**13
_CHARSET = re.compile(r';\s*charset="?([^";\s]+)', re.IGNORECASE)
_OTHER_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def codings_in(headers: Headers, name: str) -> list[str]:
    """Returns the codings that the header `name` lists, in the order in which they were applied."""
    codings = [coding.strip().lower() for value in headers.getlist(name) for coding in value.split(",")]
    return [coding for coding in codings if coding not in ("", "identity")]


def decode_body(receive: Receive, headers: Headers) -> Receive:
    if codings := codings_in(headers, "content-encoding"):
        receive = _Decompressor(receive, coding=", ".join(codings)).receive
    receive = _ByteOrderMarkRemover(receive).receive
    charset = _CHARSET.search(headers.get("content-type", ""))
    if charset and charset[1].lower() not in ("utf-8", "utf8"):
        receive = _Utf8Check(receive, charset=charset[1]).receive
    return receive


class _Decompressor:
    """Gives the body in small pieces, so that one which expands without end meets the body limit first."""

    def __init__(self, receive: Receive, *, coding: str) -> None:
        self._receive = receive
        self._coding = coding
        self._zlib = zlib.decompressobj(_WBITS_BY_CODING.get(coding, zlib.MAX_WBITS))
        self._input = bytearray()  # What has been received, and not yet decompressed.
        self._excess_bytes = 0  # What has been received, less what that has given.
        self._has_more_input = True
        self._has_more_output = False  # The input so far may give more than has been returned.

    async def receive(self) -> Message:
        if self._coding not in _WBITS_BY_CODING:
            problem = f"Content-Encoding: {self._coding} is not supported; use gzip, deflate or none"
            raise ApiError(415, problem, headers={"Accept-Encoding": "gzip, deflate"})
        if self._has_more_output:
            await asyncio.sleep(0)  # Streams get their turn between the pieces.
        else:
            message = await self._receive()
            if message["type"] != "http.request":
                return message
            self._add_input(message["body"])
            self._has_more_input = message["more_body"]
        piece = self._decompress_slice()
        self._has_more_output = bool(self._input) or len(piece) == _MAX_PIECE_BYTES
        more_body = self._has_more_input or self._has_more_output
        if not more_body and not self._zlib.eof:
            raise ApiError(400, f"the request body ends in the middle of its {self._coding} data")
        return {"type": "http.request", "body": piece, "more_body": more_body}

    def _add_input(self, compressed: bytes) -> None:
        self._excess_bytes += len(compressed)
        if self._excess_bytes > MAX_BODY_BYTES:
            problem = f"the compressed request body is over the limit of {MAX_BODY_BYTES} bytes more than its content"
            raise ApiError(413, problem, code="request_too_large")
        self._input += compressed

    def _decompress_slice(self) -> bytes:
        compressed = self._input[:_MAX_INPUT_SLICE_BYTES]
        try:
            piece = self._zlib.decompress(compressed, _MAX_PIECE_BYTES)
        except zlib.error as error:
            raise ApiError(400, f"the request body is not valid {self._coding} data: {error}") from None
        if self._zlib.unused_data:
            raise ApiError(400, f"the request body must be one {self._coding} stream, with nothing after it")
        del self._input[: len(compressed) - len(self._zlib.unconsumed_tail)]
        self._excess_bytes -= len(piece)
        return piece


class _ByteOrderMarkRemover:
    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._is_at_start = True

    async def receive(self) -> Message:
        if not self._is_at_start:
            return await self._receive()
        start = b""
        more_body = True
        while more_body and len(start) < len(codecs.BOM_UTF32_BE):
            message = await self._receive()
            if message["type"] != "http.request":
                return message
            start += message["body"]
            more_body = message["more_body"]
        self._is_at_start = False
        if start.startswith(_OTHER_BYTE_ORDER_MARKS):
            raise ApiError(415, "the request body has the byte-order mark of UTF-16 or UTF-32; send JSON as UTF-8")
        return {"type": "http.request", "body": start.removeprefix(codecs.BOM_UTF8), "more_body": more_body}


class _Utf8Check:
    """JSON is always UTF-8, but some clients label every body ISO-8859-1. Only a body that is not UTF-8 is refused."""

    def __init__(self, receive: Receive, *, charset: str) -> None:
        self._receive = receive
        self._charset = charset
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not self._is_utf8(message):
            raise ApiError(415, f"charset={self._charset} is not supported; send JSON as UTF-8")
        return message

    def _is_utf8(self, message: Message) -> bool:
        try:
            text = self._decoder.decode(message["body"], final=not message["more_body"])
        except UnicodeDecodeError:
            return False
        return "\0" not in text  # JSON has no NUL, whereas ASCII that is written as UTF-16 is full of them.
