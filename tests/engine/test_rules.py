"""What rules do to logits: against transformers where it has them, and against their definitions where it has not."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from llguidance import LLMatcher

from pdserve.common.hub.download import ModelFiles
from pdserve.common.sampling import MIN_LOGPROB, Reasoning, Rules, Sampling
from pdserve.engine.backends.sampling import scores
from pdserve.engine.backends.step_output import apply_edit, logprobs_of
from pdserve.engine.logits import matcher
from pdserve.engine.logits.matcher import Matchers
from pdserve.engine.logits.matching import Advance
from pdserve.engine.logits.processor import DeadEndError
from tests.reference import processed as p
from tests.reference.checkpoints import EOS, VOCAB
from tests.support.rules import END_THINK, THINK, edited, processor_for, write_byte_model

REFERENCE = np.load(Path(p.__file__).with_suffix(".npz"))
PROMPT = [65, THINK, END_THINK, 66]  # Markers of earlier turns must not count.
YES_OR_NO = LLMatcher.grammar_from_regex("yes|no|not")


@pytest.fixture(scope="module")
def matchers(tmp_path_factory):
    return Matchers(ModelFiles(write_byte_model(tmp_path_factory.mktemp("bytes")), ""), VOCAB)


def rows_under(rules, *, resumed):
    """With one processor throughout, or a new one at each position."""
    processor = None
    for length, logits in enumerate(p.make_logits(), p.PROMPT_LEN):
        if resumed or not processor:
            processor = processor_for(rules, p.TOKENS[: p.PROMPT_LEN], p.STOPS, p.VOCAB)
        yield edited(logits, processor, p.TOKENS[:length])


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("bias", Rules(logit_bias=p.BIAS)),
        ("repetition", Rules(repetition_penalty=1.3)),
        ("min_tokens", Rules(min_tokens=5)),
        ("bad_words", Rules(bad_words=p.BAD_WORDS)),
    ],
)
def test_a_rule_does_what_transformers_does(name, rules, resumed):
    np.testing.assert_allclose(list(rows_under(rules, resumed=resumed)), REFERENCE[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "rules", "sampling"),
    [
        ("min_p", Rules(), Sampling(1.7, min_p=0.1)),
        ("all", Rules(p.BIAS, 1.3, min_tokens=5, bad_words=p.BAD_WORDS), Sampling(1.7, 9, 0.8, min_p=0.1)),
    ],
)
def test_the_draw_is_from_the_distribution_that_transformers_gives(name, rules, sampling):
    for row, expected in zip(rows_under(rules, resumed=False), REFERENCE[name], strict=True):
        noise = scores(np.zeros_like(row), Sampling(1.0), 0)
        np.testing.assert_allclose(scores(row, sampling, 0) - noise, expected - expected.max(), atol=1e-5)


@pytest.mark.parametrize("resumed", [False, True])
def test_presence_and_frequency_count_only_the_answer_and_come_last(resumed):
    rules = Rules(p.BIAS, 1.3)
    penalized = rows_under(replace(rules, presence_penalty=0.5, frequency_penalty=-0.3), resumed=resumed)
    for length, (row, before) in enumerate(zip(penalized, rows_under(rules, resumed=False), strict=True)):
        counts = np.bincount(p.TOKENS[p.PROMPT_LEN :][:length], minlength=p.VOCAB)
        np.testing.assert_allclose(row, before - 0.5 * (counts > 0) + 0.3 * counts, atol=1e-5)


def test_penalties_keep_count_through_a_long_answer():
    processor, tokens, logits = processor_for(Rules(frequency_penalty=1.0), [9]), [9], np.zeros(VOCAB, np.float32)
    for token in random.Random(0).choices(range(VOCAB), k=900):
        tokens.append(token)
        assert (edited(logits, processor, tokens) == -np.bincount(tokens[1:], minlength=VOCAB)).all()


def test_logprobs_are_the_log_softmax():
    for token, (logits, expected) in enumerate(zip(p.make_logits(), REFERENCE["log_softmax"], strict=True)):
        actual, order = logprobs_of(logits, token, 5), np.argsort(-expected).tolist()
        assert (actual.rank, actual.top_tokens) == (order.index(token) + 1, order[:5])
        assert [actual.logprob, *actual.top_logprobs] == pytest.approx(expected[[token, *order[:5]]], abs=1e-5)
    assert logprobs_of(np.array([0, -np.inf, np.nan], np.float32), 1, 20).top_logprobs == [0, MIN_LOGPROB, MIN_LOGPROB]


def allowed(matchers, answer, **rules):
    row = edited(np.zeros(VOCAB, np.float32), processor_for(Rules(**rules), PROMPT), [*PROMPT, *answer], matchers)
    return set(np.flatnonzero(np.isfinite(row)).tolist())


def test_a_grammar_allows_a_stop_token_just_where_it_may_end(matchers):
    for answer, expected in ((b"", b"yn"), (b"n", b"o"), (b"no", [EOS, *b"t"]), (b"not", [EOS])):
        assert allowed(matchers, answer, grammar=YES_OR_NO) == set(expected)


def test_min_tokens_yields_to_a_grammar_that_is_complete(matchers):
    assert allowed(matchers, b"no", grammar=YES_OR_NO, min_tokens=9) == set(b"t")
    assert allowed(matchers, b"not", grammar=YES_OR_NO, min_tokens=9) == {EOS}


def test_rules_that_leave_no_token_are_a_dead_end(matchers):
    with pytest.raises(DeadEndError, match="no token is left"):
        allowed(matchers, b"n", grammar=YES_OR_NO, bad_words=(tuple(b"no"),))
    with pytest.raises(DeadEndError, match="no token is left"):
        processor_for(Rules(bad_words=tuple((token,) for token in range(45))), [1], (), 45).edit([1], None)
    with pytest.raises(DeadEndError, match=r"the grammar failed: .*<nothing>"):
        allowed(matchers, b"", grammar=LLMatcher.grammar_from_lark("start: <nothing>"))


@pytest.mark.parametrize(
    ("start", "answer", "expected"),
    [
        ((THINK,), [], [THINK, *b"yn"]),
        ((THINK,), b"n", b"o"),
        ((THINK,), [THINK, *b"y"], set(range(VOCAB)) - {EOS}),
        ((THINK,), [THINK, *b"y", END_THINK], b"yn"),
        ((THINK,), [THINK, END_THINK, *b"yes"], [EOS]),
        ((), [], set(range(VOCAB)) - {EOS}),
        ((), [*b"hm", END_THINK, *b"n"], b"o"),
        (tuple(b"<r>"), b"<", b"r"),
    ],
)
def test_a_grammar_applies_to_what_is_not_reasoning(matchers, start, answer, expected):
    assert allowed(matchers, answer, grammar=YES_OR_NO, reasoning=Reasoning((END_THINK,), start)) == set(expected)


@pytest.mark.parametrize(
    ("answer", "forced"),
    [
        (b"[abc", None),
        (b"[abcd", b"<"),
        (b"[abcd<", b"/"),
        (b"[ab</", b">"),
        (b"[abcd</>", None),
        (b"[</>abcdefg", None),
        (b"no reasoning", None),
    ],
)
def test_the_end_of_reasoning_is_forced_at_the_budget(matchers, answer, forced):
    reasoning = Reasoning(tuple(b"</>"), tuple(b"["), max_tokens=4)
    assert allowed(matchers, answer, reasoning=reasoning) == set(forced or range(VOCAB))


def test_allowed_tokens_narrow_every_other_rule(matchers):
    assert allowed(matchers, b"", allowed_tokens=(97, 98)) == {97, 98}
    assert allowed(matchers, b"a", allowed_tokens=(97, 98), bad_words=((97, 98),)) == {97}
    assert allowed(matchers, b"", allowed_tokens=(97, EOS), min_tokens=1) == {97}
    assert allowed(matchers, b"", allowed_tokens=tuple(b"abno"), grammar=YES_OR_NO) == set(b"n")
    with pytest.raises(DeadEndError, match="allowed_token_ids"):
        allowed(matchers, b"", allowed_tokens=(97,), grammar=YES_OR_NO)


def test_a_grammar_and_a_reasoning_budget_can_end_with_tokens_that_are_not_allowed(matchers):
    assert allowed(matchers, b"no", allowed_tokens=tuple(b"no"), grammar=YES_OR_NO) == {EOS}
    assert allowed(matchers, b"a", allowed_tokens=(97,), reasoning=Reasoning((END_THINK,), max_tokens=1)) == {END_THINK}


@pytest.mark.parametrize("seed", range(20))
def test_a_processor_that_has_just_come_says_the_same_as_one_that_was_there_throughout(matchers, seed):
    rng, schema = np.random.default_rng(seed), {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 3}
    reasoning = Reasoning((10, 10, 11), [(), (THINK,), (10, 12)][seed % 3], seed)
    grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
    rules = Rules(((10, 4.0), (THINK, 3.0)), 1.1, 0.2, 0.1, 4, ((10, 13), (14,)), grammar, reasoning)
    processor, tokens = processor_for(rules, PROMPT), list(PROMPT)
    while tokens[-1] != EOS:
        logits = rng.standard_normal(VOCAB, np.float32)
        row = edited(logits, processor, tokens, matchers)
        assert (row == edited(logits, processor_for(rules, PROMPT), tokens, matchers)).all()
        tokens.append(int(row.argmax()))
    start = processor.grammar_span(tokens).start
    assert set(json.loads(bytes(tokens[start:-1]))) <= {"a", 1}
    assert start - len(PROMPT) <= len(reasoning.start) + seed + len(reasoning.end)


@pytest.mark.parametrize(
    "rules",
    [
        Rules(((97, 2.0),), 1.3, 0.5, 0.2, min_tokens=4, bad_words=((97, 98), (98, 98, 97))),
        Rules(reasoning=Reasoning((END_THINK, 97), (), 3)),
        Rules(grammar=LLMatcher.grammar_from_regex("(a+b){3}"), frequency_penalty=0.5),
        Rules(grammar=LLMatcher.grammar_from_regex("a+b?"), reasoning=Reasoning((END_THINK,), (THINK,), 4)),
    ],
)
def test_the_edits_after_drafts_are_those_after_the_same_tokens_and_leave_no_trace(rules, matchers, monkeypatch):
    monkeypatch.setattr(matcher, "AHEAD_S", 100)
    rng, logits, compared = random.Random(0), np.linspace(-1, 1, VOCAB, dtype=np.float32), 0
    alphabet = [97, 97, 98, THINK, END_THINK]
    for _ in range(30):
        processor, tokens = processor_for(rules, PROMPT), list(PROMPT)
        for _ in range(10):
            drafts, span, match = rng.choices(alphabet, k=4), processor.grammar_span(tokens), None
            if rules.grammar:
                advance = Advance(0, "", tokens[span.start : span.stop], drafts if span.stop == len(tokens) else [])
                match = matchers.advance(matchers.start(rules.grammar), advance)
            edits = [
                processor.edit(tokens, match),
                *processor.edits_ahead(tokens, drafts, match, match.ahead if match else []),
            ]
            assert rules.grammar or len(edits) == 5
            rows = [apply_edit(logits, edit) if edit else logits for edit in edits]
            for count, row in enumerate(rows):
                expected = edited(logits, processor_for(rules, PROMPT), tokens + drafts[:count], matchers)
                np.testing.assert_array_equal(row, expected)
                compared += count > 0
            if not (allowed := [token for token in alphabet if rows[0][token] > -np.inf]):
                break
            tokens.append(rng.choice(allowed))
    assert compared > 100
