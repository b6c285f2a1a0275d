"""Reasoning, text and calls are told apart as each family writes them, wherever the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.router.text.output.delta import Delta
from pdserve.router.text.parsers import ernie, hermes, llama3, think
from pdserve.router.text.parsers.answer_parser import AnswerMarkup, AnswerParser
from tests.router.text.families import MARKERS
from tests.router.text.joining import joined

PROPERTY = settings(max_examples=200, deadline=None, derandomize=True, database=None)
NAMES = dict.fromkeys("fg")
QWEN = AnswerMarkup(think.REASONING, False, hermes.TOOLS, NAMES)
R1 = AnswerMarkup(think.REASONING, True)
LLAMA = AnswerMarkup(tools=llama3.TOOLS, tool_schemas=NAMES)
ERNIE = AnswerMarkup(ernie.REASONING, True, ernie.TOOLS, NAMES)

F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g", "arguments": {}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def pieces_of(markup, text, cuts):
    parser, deltas = AnswerParser(markup), []
    for start, end in pairwise([0, *sorted(cut for cut in cuts if cut < len(text)), len(text)]):
        parser.feed(text[start:end], last=end == len(text))
        deltas.append(Delta("", [], None))
        parser.fill(deltas[-1])
    return deltas


def parse(markup, text, cuts=()):
    whole = joined(pieces_of(markup, text, cuts))
    assert [call.index for call in whole.calls] == list(range(len(whole.calls)))
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


@pytest.mark.parametrize(
    ("markup", "text", "expected"),
    [
        (QWEN, "Hello \n", ("", "Hello \n", [])),
        (QWEN, "<think>\na\n\nb\n</think>\n\n  code", ("a\n\nb", "  code", [])),
        (QWEN, "<think>\ncut off</thi", ("cut off</thi", "", [])),
        (QWEN, "The tag <think> opens it", ("", "The tag <think> opens it", [])),
        (QWEN, f"<think>{tagged(G)}</think>{tagged(F)}", (tagged(G), "", [CALL_F])),
        (QWEN, f"Wait.\n{tagged(F)}\n{tagged(G)}\n", ("", "Wait.", [CALL_F, CALL_G])),
        (QWEN, f"a\n{tagged(F)}\nb", ("", "a\nb", [CALL_F])),
        (QWEN, tagged('{"arguments": {"a": 1}, "id": [2], "name": "f"}'), ("", "", [CALL_F])),
        (QWEN, tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), ("", "", [CALL_F])),
        (QWEN, tagged('{"name": "g"}') + tagged('{"name": "g", "arguments": null}'), ("", "", [CALL_G] * 2)),
        (QWEN, tagged('{"name": "other", "arguments": {}}'), ("", "", [("other", "{}")])),
        (QWEN, tagged(F + "}") + tagged(F[:-1]), ("", "", [CALL_F] * 2)),
        (QWEN, tagged(F[:-2]) + tagged(G), ("", "", [("f", '{"a": 1\n'), CALL_G])),
        (QWEN, f"<tool_call>{F}", ("", "", [CALL_F])),
        (QWEN, f"<tool_call>{F[:-4]}", ("", "", [("f", '{"a":')])),
        (QWEN, "Use <tool_call> tags, or {}", ("", "Use <tool_call> tags, or {}", [])),
        (QWEN, "a\n" + tagged('{"name": 3}'), ("", "a\n" + tagged('{"name": 3}'), [])),
        (AnswerMarkup(tools=hermes.TOOLS, parallel=False), tagged(F) + tagged(G), ("", "", [CALL_F])),
        (R1, f"a\n</think>\n\n{tagged(F)}", ("a", tagged(F), [])),
        (LLAMA, '{"name": "f", "parameters": {"a": 1}}', ("", "", [CALL_F])),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', ("", "", [CALL_G])),
        (LLAMA, f"{F}; {G}\n", ("", "", [CALL_F, CALL_G])),
        (LLAMA, f"Wait. <|python_tag|>{F}", ("", "Wait.", [CALL_F])),
        (LLAMA, ' {"name": "Ada", "parameters": {}}', ("", ' {"name": "Ada", "parameters": {}}', [])),
        (LLAMA, f"Write {F}", ("", f"Write {F}", [])),
        (ERNIE, "a\n</think>\n\n<response>\nb\n\nc\n</response>\n", ("a", "b\n\nc", [])),
        (ERNIE, "a\n</think>\nb", ("a", "b", [])),
        (ERNIE, f"a\n</think>\n\n\n{tagged(F)}\n\n{tagged(G)}\n", ("a", "", [CALL_F, CALL_G])),
        (ERNIE, f"a\n</think>\n<response>\nb\n</response>\n\n{tagged(F)}\n", ("a", "b", [CALL_F])),
    ],
)
def test_an_answer_is_split_into_reasoning_text_and_calls(markup, text, expected):
    assert parse(markup, text) == expected
    assert parse(markup, text, range(1, len(text))) == expected


def test_a_call_is_named_once_and_its_arguments_flow_before_it_ends():
    text = f"<tool_call>{F[:-2]}"
    first, *rest = [piece for delta in pieces_of(QWEN, text, range(1, len(text))) for piece in delta.calls]
    assert (first.name, first.id[:5], first.arguments) == ("f", "call_", "{")
    assert [(piece.name, piece.id, piece.arguments) for piece in rest] == [(None, None, char) for char in '"a": 1']


FRAGMENTS = [*MARKERS, *'{}[]",:; \n\\<é', F, G, F[:20], F[20:], '"name"', '"arguments"', "<tool", "</", tagged(F)]
cut_sets = st.sets(st.integers(1, 150), max_size=60)


@PROPERTY
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14), cuts=cut_sets)
def test_even_nonsense_is_split_the_same_wherever_it_is_cut(fragments, cuts):
    text = "".join(fragments)
    for markup in (QWEN, R1, LLAMA, ERNIE):
        assert parse(markup, text, cuts) == parse(markup, text, range(1, len(text))) == parse(markup, text)


@PROPERTY
@given(fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=14), cuts=cut_sets)
def test_text_with_no_call_in_it_is_left_as_it_is(fragments, cuts):
    text = "".join(fragments)
    for tools in (hermes.TOOLS, llama3.TOOLS):
        _, shown, calls = parse(AnswerMarkup(tools=tools, tool_schemas=NAMES), text, cuts)
        assert calls or shown == text


awkward_text = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.integers() | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=5,
)


@settings(PROPERTY, max_examples=80)
@given(calls=st.lists(st.dictionaries(awkward_text, values, max_size=3), min_size=1, max_size=3), cuts=cut_sets)
def test_arguments_come_through_whatever_they_hold(calls, cuts):
    written = [json.dumps({"name": "f", "arguments": arguments}) for arguments in calls]
    for markup, text in (
        (QWEN, "\n".join(map(tagged, written))),
        (ERNIE, "</think>" + "\n".join(map(tagged, written))),
        (LLAMA, "; ".join(written)),
    ):
        assert parse(markup, text, cuts) == ("", "", [("f", json.dumps(arguments)) for arguments in calls])
