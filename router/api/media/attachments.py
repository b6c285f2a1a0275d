"""Takes long base64 strings out of a JSON body as it arrives, so that no parser ever holds the GIL for them.

Each leaves a short random *reference* in its place. The limits on a body's text then apply to what remains.
"""

import base64
import binascii
import io
import re
import secrets
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

# A string is taken out once this much of it has come.
_MIN_BYTES = 2**12
_PIECE_BYTES = 2**19  # This much takes about a millisecond to decode.
_URL_KEYS = ("url", "image_url", "video_url", "image", "video")
_URL_KEY = re.compile(rb'"(?:%b)"\s*:\s*"\Z' % "|".join(_URL_KEYS).encode())
_DATA_KEY = re.compile(rb'"data"\s*:\s*"\Z')  # Anthropic's base64 has no header.
_MAX_KEY_BYTES = 64
_DATA_URL_HEADER = re.compile(rb"data:[^,]{0,200};base64,", re.IGNORECASE)
# The digits of both alphabets, and the escapes that clients write among them.
_BASE64 = re.compile(rb"(?:[\w+/=%-]++|\\[/rn]|\\u00)*+(?:\\u?0?)?")
_REFERENCE = re.compile(rb"attachment-[0-9a-f]{32}")
_UNFINISHED_ESCAPE = re.compile(rb"(?:\\(?:u[0-9a-fA-F]{0,3})?|%[0-9a-fA-F]?)\Z")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# What quoting for a URL makes of base64. A general unquoting would take a hundred times as long, in Python.
_PERCENT_ESCAPES = {spelling % byte: bytes([byte]) for byte in b"+/= \r\n" for spelling in (b"%%%02X", b"%%%02x")}


class Attachment:
    """One file. It is base64 with JSON's escapes at first, and gives that text up as it is decoded."""

    def __init__(self) -> None:
        self.text_bytes = 0
        self.data: bytes | None = None
        self._pieces = deque([bytearray()])

    def append(self, text: bytes | bytearray) -> None:
        self.text_bytes += len(text)
        for start in range(0, len(text), _PIECE_BYTES):
            if len(self._pieces[-1]) >= _PIECE_BYTES:
                self._pieces.append(bytearray())
            self._pieces[-1] += text[start : start + _PIECE_BYTES]

    def ends_with_backslash(self) -> bool:
        return self._pieces[-1].endswith(b"\\")

    def text(self) -> bytes:
        return b"".join(self._pieces) if self.data is None else base64.b64encode(self.data)

    def decode(self) -> Iterator[None]:
        """Sets `data`, and yields after each piece. Raises `ValueError` if the text is not base64.

        Clients wrap lines, leave the padding out, use the alphabet for URLs, and escape characters. All of that passes.
        """
        output = io.BytesIO()
        unfinished = b""
        digits = b""
        while self._pieces:
            text = unfinished + self._pieces.popleft()
            escape = _UNFINISHED_ESCAPE.search(text, max(0, len(text) - 5)) if self._pieces else None
            unfinished = escape[0] if escape else b""
            digits += _unescape(text.removesuffix(unfinished)).translate(_FROM_URL_SAFE, b"= \t\r\n")
            if not self._pieces:
                digits += b"=" * (-len(digits) % 4)
            end = len(digits) // 4 * 4
            output.write(binascii.a2b_base64(digits[:end], strict_mode=True))
            digits = digits[end:]
            yield
        self.data = output.getvalue()


def _unescape(text: bytes) -> bytes:
    if b"\\" in text:
        try:
            text = msgspec.json.decode(b'"%b"' % text, type=str).encode()
        except msgspec.DecodeError:
            raise ValueError("a broken escape") from None
    for escape, character in _PERCENT_ESCAPES.items():
        if b"%" not in text:
            break
        text = text.replace(escape, character)
    return text


class Attachments:
    """The attachments of one request, by their references."""

    def __init__(self) -> None:
        self._by_reference: dict[str, Attachment] = {}

    def __bool__(self) -> bool:
        return bool(self._by_reference)

    def add(self, attachment: Attachment) -> str:
        reference = f"attachment-{secrets.token_hex(16)}"
        self._by_reference[reference] = attachment
        return reference

    def remove(self, reference: str) -> Attachment:
        return self._by_reference.pop(reference)

    def find(self, payload: str) -> Attachment:
        """`payload` is what a data URL has after its comma: a reference, or base64 that was too short to take out."""
        if attachment := self._by_reference.get(payload):
            return attachment
        attachment = Attachment()
        attachment.append(payload.encode())
        return attachment

    def count_text_bytes(self, json_text: bytes) -> int:
        """Returns the size of the attachments that the JSON refers to."""
        references = _REFERENCE.findall(json_text) if self else []
        found = (self._by_reference.get(reference.decode()) for reference in references)
        return sum(attachment.text_bytes for attachment in found if attachment)

    def put_back(self, json_text: bytes | bytearray, only: Collection[str] | None = None) -> bytes:
        """Returns the JSON with base64 in place of its references."""

        def replace(match: re.Match[bytes]) -> bytes:
            reference = match[0].decode()
            is_wanted = reference in (self._by_reference if only is None else only)
            return self._by_reference[reference].text() if is_wanted else match[0]

        return _REFERENCE.sub(replace, bytes(json_text))

    def outside_media(self, fields: dict[str, Any]) -> set[str]:
        """Returns the references that stand for no medium in a parsed body, such as one in a tool call's input."""
        turns = [*_objects_in(fields, "messages"), *_objects_in(fields, "input")]
        parts = [part for turn in turns for key in ("content", "output") for part in _objects_in(turn, key)]
        parts += [inner for part in parts for inner in _objects_in(part, "content")]
        in_media = {url.rpartition(",")[2] for part in parts for url in _urls_of(part) if isinstance(url, str)}
        return self._by_reference.keys() - in_media


def _objects_in(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    members = parent.get(key)
    return [member for member in members if isinstance(member, dict)] if isinstance(members, list) else []


def _urls_of(part: dict[str, Any]) -> Iterator[object]:
    for key in _URL_KEYS:
        value = part.get(key)
        yield value.get("url") if isinstance(value, dict) else value
    source = part.get("source")
    if isinstance(source, dict):
        yield source.get("data" if source.get("type") == "base64" else "url")


class Splitter:
    """Is fed JSON in chunks of any size, and parts it into `text` and attachments."""

    def __init__(self, attachments: Attachments) -> None:
        self.text = bytearray()
        self._attachments = attachments
        self._arriving: Attachment | None = None
        self._reference = ""
        # Where the text after the last quote begins. It is None once that text is known to be no attachment.
        self._run_start: int | None = None

    def feed(self, chunk: bytes) -> None:
        start = 0
        while start < len(chunk):
            if self._arriving is None:
                self._add_text(chunk[start : start + _MIN_BYTES])
                start += _MIN_BYTES
                continue
            quote = chunk.find(b'"', start)
            end = len(chunk) if quote < 0 else quote
            self._arriving.append(chunk[start:end])
            if quote >= 0:
                self._end_attachment(self._arriving)
            start = end

    def _add_text(self, piece: bytes) -> None:
        text = self.text
        text += piece
        last_quote = text.rfind(b'"', len(text) - len(piece))
        if last_quote >= 0:
            self._run_start = last_quote + 1
        if self._run_start is None or len(text) - self._run_start < _MIN_BYTES:
            return
        payload_start = self._find_payload(self._run_start)
        self._run_start = None
        if payload_start is not None:
            self._arriving = Attachment()
            self._arriving.append(text[payload_start:])
            self._reference = self._attachments.add(self._arriving)
            text[payload_start:] = self._reference.encode()

    def _find_payload(self, string_start: int) -> int | None:
        before = bytes(self.text[max(0, string_start - _MAX_KEY_BYTES) : string_start])
        if _DATA_KEY.search(before):
            # A document's text has this key too, and must not wait for the memory of images.
            return string_start if _BASE64.fullmatch(self.text, string_start, string_start + _MIN_BYTES) else None
        header = _URL_KEY.search(before) and _DATA_URL_HEADER.match(self.text, string_start)
        return header.end() if header else None

    def _end_attachment(self, attachment: Attachment) -> None:
        self._arriving = None
        if attachment.ends_with_backslash():  # The quote may be escaped, and base64 has none. So this is text.
            self._attachments.remove(self._reference)
            self.text[-len(self._reference) :] = attachment.text()
