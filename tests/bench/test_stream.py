import json

import pytest

from pdserve.bench.load.outcome import Outcome
from pdserve.bench.load.stream import StreamError, StreamReader, error_message

USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 9}}\n\n'


def chunk(**choice):
    return f"data: {json.dumps({'choices': [choice], 'usage': None})}\n\n".encode()


def read(*pieces):
    """Piece n arrives at n seconds."""
    outcome = Outcome()
    reader = StreamReader(outcome)
    for now_s, piece in enumerate(pieces):
        reader.feed(piece, now_s)
    reader.close(len(pieces))
    return outcome


def test_tokens_are_counted_from_usage_and_timed_by_chunk():
    outcome = read(chunk(text="a b c"), chunk(text=""), chunk(text="d", finish_reason="length"), USAGE)
    assert (outcome.input_tokens, outcome.output_tokens) == (3, 9)
    assert (outcome.chunks_s, outcome.ended_s) == ([0, 1, 2], 2)


def test_comments_and_the_chunks_that_open_and_close_a_chat_are_not_tokens():
    outcome = read(
        b": keep-alive\n\n",
        chunk(delta={"role": "assistant", "content": ""}),
        chunk(delta={"role": "assistant", "reasoning_content": "a"}),
        chunk(delta={"content": "b"}),
        chunk(delta={}, finish_reason="stop"),
        b"data: [DONE]\n\n",
    )
    assert outcome.chunks_s == [2, 3]


def test_an_answer_of_one_token_without_text_still_has_a_first_token():
    assert read(b": wait\n\n", chunk(text="", finish_reason="length")).chunks_s == [1]


def test_chunks_stand_in_for_missing_usage():
    outcome = read(chunk(text="a"), chunk(text="b", finish_reason="length"))
    assert (outcome.output_tokens, outcome.has_usage) == (2, False)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_may_be_cut_anywhere(newline):
    stream = chunk(text="a") + b'data:{"choices":\ndata: [{"text": "b", "finish_reason": "stop"}]}\n\n' + USAGE.strip()
    outcome = read(*(bytes([byte]) for byte in stream.replace(b"\n", newline)))
    assert (len(outcome.chunks_s), outcome.output_tokens) == (2, 9)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (b'data: {"error": {"message": "node lost"}}\n\n', "error event: node lost"),
        (b"event: error\ndata: overloaded\n\n", "error event: overloaded"),
        (USAGE + b"data: [DONE]\n\n", "no finish_reason"),
        (chunk(text="", finish_reason="abort"), "finish_reason abort"),
        (b'data: {"choices": [', "malformed chunk"),
    ],
)
def test_a_stream_that_does_not_end_well_is_a_failure(ending, cause):
    with pytest.raises(StreamError, match=cause):
        read(chunk(text="a"), ending)


@pytest.mark.parametrize(
    "body", [b'{"error": {"message": "too busy"}}', b'{"error": "too busy"}', b'{"detail": "too busy"}', b"too\r\nbusy"]
)
def test_the_message_is_found_in_any_usual_error_body(body):
    assert error_message(body) == "too busy"
