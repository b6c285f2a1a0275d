"""Collects an answer that is not streamed, and sends it as one JSON body."""

from array import array
from dataclasses import replace

from starlette.types import Send

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.answering.choice import Choice
from pdserve.router.api.guards.memory import BYTES_PER_KEPT_LOGPROB, MemoryReservation
from pdserve.router.api.sending.connection import task_group
from pdserve.router.api.sending.lazy_json import encode_in_blocks
from pdserve.router.api.sending.pacing import TimeSlicer
from pdserve.router.streams.score_table import ScoreTable
from pdserve.router.text.output.delta import ClientFinishReason, Delta, ToolCallDelta

_JSON_HEADER = (b"content-type", b"application/json")
# A longer body is sent in chunks while it is being encoded, and so has no Content-Length.
_MAX_BUFFERED_BYTES = 2**20
_BYTES_PER_TOKEN = 16  # What a token takes in a transcript and in its stream together.
_BYTES_PER_CALL = 400


class Transcript:
    """The output of one choice so far. It may have millions of tokens, so it keeps them in compact arrays."""

    def __init__(self, memory: MemoryReservation) -> None:
        self._memory = memory
        self._text = bytearray()
        self._reasoning = bytearray()
        # Each tool call's first delta, with all of the call's arguments.
        self._calls: list[tuple[ToolCallDelta, bytearray]] = []
        self._token_ids = array("I")
        self._offsets = array("I")
        self._logprobs = ScoreTable()
        self._finish_reason: ClientFinishReason | None = None

    def add(self, delta: Delta) -> None:
        size_bytes = _BYTES_PER_TOKEN * len(delta.token_ids)
        size_bytes += _append(self._text, delta.text)
        size_bytes += _append(self._reasoning, delta.reasoning)
        for call in delta.calls:
            if not self._calls or self._calls[-1][0].index != call.index:
                self._calls.append((call, bytearray()))
                size_bytes += _BYTES_PER_CALL
            size_bytes += _append(self._calls[-1][1], call.arguments)
        for logprobs in delta.logprobs:
            self._logprobs.append(logprobs)
            size_bytes += BYTES_PER_KEPT_LOGPROB * (1 + len(logprobs.top_tokens))
        self._token_ids.extend(delta.token_ids)
        self._offsets.extend(delta.offsets)
        self._finish_reason = delta.finish_reason
        self._memory.reserve(size_bytes, is_running=True)

    def whole(self) -> Delta:
        """Returns the whole output as one delta."""
        return Delta(
            text=self._text.decode(),
            token_ids=self._token_ids.tolist(),
            finish_reason=self._finish_reason,
            reasoning=self._reasoning.decode(),
            calls=[replace(first, arguments=arguments.decode()) for first, arguments in self._calls],
            logprobs=self._logprobs,
            offsets=self._offsets,
        )


def _append(utf8: bytearray, text: str) -> int:
    """Appends the text, and returns the number of bytes that it added."""
    encoded = text.encode()
    utf8 += encoded
    return len(encoded)


async def read_whole(answer: Answer) -> list[Transcript]:
    """Reads all choices to their end, and returns a transcript of each."""
    slicer = TimeSlicer(answer.pacing.time_slice_s)

    async def read(choice: Choice) -> Transcript:
        transcript = Transcript(answer.memory)
        while not choice.finished:
            tokens, finish_reason = await choice.read_tokens()
            async with slicer:
                transcript.add(choice.to_delta(tokens, finish_reason))
        return transcript

    async with task_group() as group:
        tasks = [group.create_task(read(choice)) for choice in answer.choices]
    return [task.result() for task in tasks]


async def send_json(send: Send, value: object, answer: Answer) -> None:
    """Sends a 200 with `value`, which may contain lazy arrays."""
    blocks = encode_in_blocks(value)
    body = bytearray()
    is_chunked = False
    async for block in blocks:
        answer.memory.reserve(len(block), is_running=True)
        body += block
        if len(body) > _MAX_BUFFERED_BYTES and answer.allows_chunked:
            is_chunked = True
            break

    if not is_chunked:
        headers = [_JSON_HEADER, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        return

    await send({"type": "http.response.start", "status": 200, "headers": [_JSON_HEADER]})
    await send({"type": "http.response.body", "body": body, "more_body": True})
    async for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
    await send({"type": "http.response.body", "body": b"", "more_body": False})
