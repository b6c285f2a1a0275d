"""Stop strings apply to the answer and not to the reasoning, and match the text of special tokens."""

import pytest

from pdserve.router.text.output.output_text import OutputText
from pdserve.router.text.parsers import harmony
from pdserve.router.text.parsers.answer_parser import AnswerMarkup
from tests.router.text.call_formats import format_model
from tests.router.text.families import family_model, tokens_of
from tests.router.text.joining import joined
from tests.router.text.tiny_tokenizers import EOS


def run(model, text, stops, *, markup=None, end=(), **options):
    """Returns the reasoning, the text and the stop string, which must be the same streamed and whole."""
    tokens = [*tokens_of(model, text), *end]
    results = []
    for groups in ([tokens], [[token] for token in tokens]):
        output = OutputText(model, [1], stops=stops, skip_special_tokens=True, markup=markup, **options)
        deltas = []
        for count, group in enumerate(groups, start=1):
            deltas.append(output.add(group, ("stop" if end else "length") if count == len(groups) else None))
            if deltas[-1].finish_reason:
                break
        delta = joined(deltas)
        assert (delta.finish_reason == "stop") == bool(output.stop_string or end)
        results.append((delta.reasoning, delta.text, output.stop_string))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("markers", ["added", "special", "text"])
@pytest.mark.parametrize(
    ("family", "text", "stops", "expected"),
    [
        ("qwen", "<think>\na b\n</think>\n\nc b d", ["b"], ("a b", "c ", "b")),
        ("qwen", "<think>\na\n\nb\n</think>\n\nc\n\nd", ["\n\n"], ("a\n\nb", "c", "\n\n")),
        ("qwen", "<think>a</think>b", ["<", "think", "<think>", "ab"], ("a", "b", "")),
        ("qwen", "no reasoning", ["reason"], ("", "no ", "reason")),
        ("qwen", "<think>a<mark>b</think>c<mark>d", ["<mark>"], ("ab", "c", "<mark>")),
        ("qwen", "<think>a</think>b", ["</think>"], ("a", "", "</think>")),
        ("qwen", "<think>a</think>b EN", ["END"], ("a", "b EN", "")),
        ("qwen", "<think>a</thi", ["a"], ("a</thi", "", "")),
        ("ernie", "a\n</think>\n<response>\nb\nc\n</response>", ["\n"], ("a", "b", "\n")),
    ],
)
def test_stops_apply_to_the_answer(family, markers, text, stops, expected):
    model = family_model(family, markers)
    markup = AnswerMarkup(reasoning=model.reasoning_format, reasoning_is_open=family == "ernie")
    assert run(model, text, stops, markup=markup) == expected


@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        ("<mark>", "xa", True),
        ("ark", "xa", True),
        ("a<mark>b", "x", True),
        ("ab", "x", True),
        ("a<mark>c", "xaby", False),
        ("<mark>by!", "xaby", False),
    ],
)
def test_a_stop_matches_a_special_token_that_is_not_shown(stop, text, found):
    model = family_model("plain")
    matched = stop if found else ""
    assert run(model, "xa<mark>by", [stop]) == ("", text, matched)
    assert run(model, "xa<mark>by", [stop], include_stop=True) == ("", text + matched, matched)


def test_the_eos_that_ends_an_answer_is_no_stop_string():
    assert run(family_model("plain"), "a", ["<"], end=[EOS], include_stop=True) == ("", "a", "")


def test_min_tokens_puts_off_the_answers_stops():
    model = family_model("qwen")
    markup = AnswerMarkup(reasoning=model.reasoning_format)
    assert run(model, "<think>a</think>b.c.d", ["."], markup=markup, min_tokens=5) == ("a", "b.c", ".")


def test_harmonys_headers_are_no_part_of_the_answer():
    text = "<|channel|>analysis<|message|>a b<|end|><|start|>assistant<|channel|>final<|message|>c b d"
    markup = AnswerMarkup(reasoning=harmony.REASONING)
    model = format_model("harmony", special=True)
    assert run(model, text, ["b", "final", "<|end|>"], markup=markup) == ("a b", "c ", "b")
