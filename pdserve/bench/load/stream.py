"""Reads one server-sent event stream of a completion or chat completion into an `Outcome`."""

import msgspec

from pdserve.bench.load.outcome import Outcome
from pdserve.bench.report.wording import printable

_MAX_MESSAGE_CHARS = 300


class StreamError(Exception):
    """The server's answer is a failure. The message is the cause to report."""


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_NO_DELTA = _Delta()


class StreamReader:
    """Parses a stream from pieces of bytes, which may be cut anywhere, and notes when each chunk arrived."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._partial_line = b""
        self._data_lines: list[bytes] = []
        self._is_error_event = False
        self._finished = False

    def feed(self, piece: bytes, now_s: float) -> None:
        *lines, self._partial_line = (self._partial_line + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data_lines.append(line.removeprefix(b"data:"))
            elif line.startswith(b"event:"):
                self._is_error_event = line.removeprefix(b"event:").strip() == b"error"
            elif line in (b"", b"\r"):  # A blank line ends an event.
                data = b"\n".join(self._data_lines).strip()
                self._data_lines.clear()
                if self._is_error_event:
                    raise StreamError(f"error event: {error_message(data)}")
                if data and data != b"[DONE]":
                    self._record_chunk(data, now_s)

    def close(self, now_s: float) -> None:
        self.feed(b"\n\n", now_s)  # The last event may lack its blank line.
        if not self._finished:
            raise StreamError("the stream ended with no finish_reason")
        if not self._outcome.has_usage:
            self._outcome.output_tokens = len(self._outcome.chunks_s)

    def _record_chunk(self, data: bytes, now_s: float) -> None:
        outcome = self._outcome
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StreamError(f"malformed chunk: {error}") from None
        if chunk.error:
            raise StreamError(f"error event: {error_message(data)}")
        if chunk.usage:
            outcome.input_tokens = chunk.usage.prompt_tokens
            outcome.output_tokens = chunk.usage.completion_tokens
            outcome.has_usage = True
        if not chunk.choices or self._finished:
            return
        choice = chunk.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise StreamError(f"the stream ended with finish_reason {choice.finish_reason}")
        delta = choice.delta or _NO_DELTA
        has_text = choice.text or delta.content or delta.reasoning or delta.reasoning_content
        # A token can have no text, as when it is half of a character, so an empty chunk counts as a token too.
        # The exceptions are the empty chunks that open a chat with its role, or that end an answer.
        if choice.finish_reason:
            self._finished = True
            outcome.ended_s = now_s
            if has_text or not outcome.chunks_s:
                outcome.chunks_s.append(now_s)
        elif has_text or delta.role is None:
            outcome.chunks_s.append(now_s)


def error_message(body: bytes) -> str:
    """Returns the message in an error body of any usual shape, as one short line that is safe to print."""
    text = body.decode(errors="replace")
    try:
        message = msgspec.json.decode(text)
    except msgspec.DecodeError:
        message = text or "no message"
    for key in ("error", "detail", "message"):
        if isinstance(message, dict):
            message = message.get(key) or message
    return printable(str(message))[:_MAX_MESSAGE_CHARS]
