"""Tokens become the same text however they are grouped, and stop strings never show."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.detokenizer import Detokenizer
from pdserve.router.text.output.output_text import OutputText
from tests.router.text.joining import joined
from tests.router.text.tiny_tokenizers import (
    BOS,
    EOS,
    LETTER_AND_LEAD,
    MARK,
    STRADDLE,
    VOCAB_SIZE,
    WORDS,
    load_tiny_model,
    sentencepiece_tokenizer,
)

PROPERTY = settings(max_examples=150, deadline=None, derandomize=True, database=None)
HELLO, WORLD, SPACE = WORDS["▁Hello"], WORDS["▁world"], WORDS["▁"]
UNKNOWN = VOCAB_SIZE - 1

# Runs reach past the number of tokens that the detokenizer will hold.
awkward_runs = st.lists(st.sampled_from([0xE4, 0xB8, 0xAD, 0xF0, 0x9F, 0xFF, STRADDLE]), min_size=14, max_size=40)
single_tokens = st.sampled_from([*b"ab ", LETTER_AND_LEAD, EOS, MARK, UNKNOWN]) | st.integers(0, VOCAB_SIZE - 1)
characters = st.sampled_from("é中🌍\ufffd").map(lambda char: list(char.encode()))
token_lists = st.lists(awkward_runs | characters | st.lists(single_tokens, min_size=1), min_size=1, max_size=6).map(
    lambda runs: [token for run in runs for token in run]
)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return load_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return load_tiny_model(tmp_path_factory.mktemp("model"), sentencepiece_tokenizer())


def stream(model, tokens, *, cuts=None, prompt=(BOS,), stops=(), reason="length", skip_special_tokens=True):
    """Feeds `tokens` in groups that end at `cuts`, by default one at a time."""
    output = OutputText(model, list(prompt), stops=stops, skip_special_tokens=skip_special_tokens)
    inner = [cut for cut in range(1, len(tokens)) if cuts is None or cut in cuts]
    deltas = []
    for start, end in pairwise([0, *inner, len(tokens)]):
        deltas.append(output.add(list(tokens[start:end]), reason if end == len(tokens) else None))
        if deltas[-1].finish_reason:
            break
    return deltas


def whole(model, tokens, **options):
    (delta,) = stream(model, tokens, cuts=(), **options)
    return delta


@PROPERTY
@given(tokens=token_lists, prompt=token_lists)
def test_any_byte_level_tokens_give_the_text_of_one_decode(byte_level, tokens, prompt):
    assert whole(byte_level, tokens, prompt=prompt).text == byte_level.tokenizer.decode(tokens)


@PROPERTY
@given(text=st.text(st.sampled_from("a é中🌍\n") | st.characters(codec="utf-8"), min_size=1, max_size=40))
def test_valid_text_comes_back_unchanged(byte_level, sentencepiece, text):
    for model in (byte_level, sentencepiece):
        assert joined(stream(model, text.encode(), prompt=b"x")).text == text


@PROPERTY
@given(
    tokens=token_lists,
    cuts=st.sets(st.integers(1, 60)),
    stops=st.lists(st.text("ab 中\ufffd", max_size=3), max_size=3),
    reason=st.sampled_from(["stop", "length"]),
)
def test_pieces_join_to_the_unstreamed_result(byte_level, sentencepiece, tokens, cuts, stops, reason):
    for model in (byte_level, sentencepiece):
        pieces = stream(model, tokens, cuts=cuts, stops=stops, reason=reason)
        assert joined(pieces) == whole(model, tokens, stops=stops, reason=reason)


@PROPERTY
@given(
    text=st.text("ab中", min_size=1, max_size=20),
    stops=st.lists(st.text("ab中", min_size=1, max_size=4), min_size=1, max_size=3),
    cuts=st.sets(st.integers(1, 40)),
)
def test_output_ends_before_the_first_stop_to_be_completed(byte_level, text, stops, cuts):
    expected = Delta(text, list(text.encode()), "length")
    for end in range(1, len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = Delta(text[: end - max(lengths)], list(text[:end].encode()), "stop")
            break
    assert joined(stream(byte_level, text.encode(), cuts=cuts, stops=stops)) == expected


def test_text_is_held_only_while_it_may_begin_a_stop(byte_level):
    assert [delta.text for delta in stream(byte_level, b"aENxEN", stops=["END"])] == ["a", "", "", "ENx", "", "EN"]


def test_a_long_run_of_tokens_that_all_end_inside_a_character_stays_whole(byte_level):
    pieces = stream(byte_level, [0xE4, 0xB8, *[STRADDLE] * 100, 0xAD])
    assert joined(pieces).text == "中" * 101


@pytest.mark.parametrize("family", ["byte_level", "sentencepiece"])
def test_invalid_bytes_are_let_go_instead_of_piling_up(request, family):
    detokenizer = Detokenizer(request.getfixturevalue(family), [BOS], frozenset())
    shown = 0
    for count in range(1, 2001):
        shown += len(detokenizer.step(0xFF))
        assert count - shown <= 16
    assert shown + len(detokenizer.flush()) == 2000


def test_an_invalid_byte_after_shown_bytes_does_not_break_the_stream(sentencepiece):
    assert whole(sentencepiece, [*"é".encode(), 0xFF, HELLO, WORLD]).text == "é\ufffd Hello world"


@pytest.mark.parametrize(
    ("prompt", "tokens", "text"),
    [
        ([BOS, HELLO], [WORLD], " world"),
        ([BOS, HELLO, SPACE], [WORLD], " world"),
        ([BOS, HELLO, *"中".encode()], [WORLD], " world"),
        ([BOS, HELLO], [WORDS["ing"], SPACE, SPACE, WORLD], "ing   world"),
        ([BOS, HELLO], [MARK, UNKNOWN, WORLD, *[MARK] * 40, WORLD], " world world"),
        ([BOS, *("中" * 5).encode()], [WORLD], " world"),
        ([BOS], [HELLO, WORLD], "Hello world"),
    ],
)
def test_sentencepiece_spaces_are_those_of_prompt_and_answer_together(sentencepiece, prompt, tokens, text):
    assert whole(sentencepiece, tokens, prompt=prompt).text == text


def test_special_tokens_show_on_request_but_eos_never(byte_level):
    tokens = [*b"a", MARK, EOS, UNKNOWN, *b"b"]
    assert whole(byte_level, tokens).text == "ab"
    assert whole(byte_level, tokens, skip_special_tokens=False).text == "a<mark>b"


def test_a_stop_token_counts_but_does_not_show(byte_level):
    assert whole(byte_level, b"ab.", reason="stop") == Delta("ab", list(b"ab."), "stop")
