"""Rules and logprobs on engines in this process, whatever befalls a sequence on its way."""

import json
import random
import re
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from pdserve.common.sampling import Reasoning, Rules, Sampling
from tests.reference.checkpoints import EOS
from tests.support.backends import CPU
from tests.support.engines import Engines
from tests.support.judge import Judge
from tests.support.rules import END_THINK, THINK, write_byte_model

WORDS = r"([a-z]{1,6} ){300}"
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.05}
# Each kind has the fields of a request, and the rules that a router makes of them.
KINDS = [
    ({}, Rules()),
    (PENALTIES | {"logit_bias": {"65": 3, "66": -100}}, Rules(((65, 3), (66, -100)), **PENALTIES)),
    (
        {"ignore_eos": False, "min_tokens": 60, "logit_bias": {"2": 1, "97": 4, "98": 4}, "bad_words": ["ab"]},
        Rules(((2, 1), (97, 4), (98, 4)), min_tokens=60, bad_words=((97, 98),)),
    ),
    (PENALTIES | {"guided_regex": WORDS}, Rules(grammar=LLMatcher.grammar_from_regex(WORDS), **PENALTIES)),
]

_UNKNOWN_TOKEN = 'start: "a" <nothing>'
# After three letters, this grammar has more alternatives than the parser allows.
_TOO_WIDE = "start: /[a-z]{3}/ (" + "|".join(f"r{n}" for n in range(2500)) + ")"
_TOO_WIDE += "".join(f'\nr{n}: "x" "{n}"' for n in range(2500))
# Each dead end has the fields of a request, their rules, and a part of the error.
DEAD_ENDS = {
    "banned": (
        {"guided_regex": "abc", "bad_words": ["bc"]},
        Rules(grammar=LLMatcher.grammar_from_regex("abc"), bad_words=(tuple(b"bc"),)),
        "no token is left",
    ),
    "unknown_token": (
        {"guided_grammar": _UNKNOWN_TOKEN},
        Rules(grammar=LLMatcher.grammar_from_lark(_UNKNOWN_TOKEN)),
        "the grammar failed",
    ),
    "too_wide": (
        {"guided_grammar": _TOO_WIDE},
        Rules(grammar=LLMatcher.grammar_from_lark(_TOO_WIDE)),
        "the grammar failed: Parser Error",
    ),
}


def prompt(seed, length):
    return random.Random(seed).choices(range(5, 250), k=length)


def ask_scored(engines, tokens, max_tokens, kind, seed=0, **placement):
    """Asks as `ScoredAnswer` does over HTTP: for the logprobs of the prompt and of the answer."""
    fields, rules = kind
    ignores_eos = fields.get("ignore_eos", not rules.grammar)
    return engines.ask(
        tokens,
        max_tokens,
        Sampling(1.0, seed=seed, min_p=0.01, logprobs=2),
        rules=rules,
        stop_token_ids=frozenset() if ignores_eos else frozenset([EOS]),
        prompt_logprobs=2,
        **placement,
    )


def check_scored(judge, answer):
    answer.result()
    of_prompt = [answer.prompt_logprobs[position] for position in range(1, len(answer.prompt))]
    scores = [(found.logprob, dict(enumerate(found.top_logprobs))) for found in of_prompt + answer.logprobs]
    judge.check(
        SimpleNamespace(
            prompt=answer.prompt,
            result=answer.result,
            scores=[(None, None), *scores],
            sampling=answer.fields["sampling"],
            rules=answer.fields["rules"],
            stops=answer.fields["stop_token_ids"],
        )
    )


def load_vocabulary(engines, node):
    """A node's first grammar waits for this. Later sequences with grammars run side by side with the others."""
    rules = Rules(grammar=LLMatcher.grammar_from_regex("a"))
    engines.ask([5], node=node, rules=rules, stop_token_ids=frozenset([EOS])).result()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model, CPU)


@pytest.fixture(scope="module")
def two_engines(model):
    """Each pool holds 512 tokens."""
    return Engines(model, count=2, num_gpu_blocks_override=32)


@pytest.fixture
def engines(two_engines):
    yield two_engines
    two_engines.settle()


def test_rules_and_logprobs_outlast_preemption(engines, judge):
    load_vocabulary(engines, node=0)
    answers = [ask_scored(engines, prompt(seed, 70), 150, kind, seed) for seed, kind in enumerate(KINDS)]
    for answer in answers:
        check_scored(judge, answer)
    assert re.match(r"([a-z]{1,6} ){20}", bytes(answers[3].tokens).decode())
    assert b"ab" not in bytes(answers[2].tokens)
    assert len(answers[2].tokens) > 60
    assert engines.nodes[0].load.preemptions


@pytest.mark.parametrize("length", [1, 2, 16, 17, 511])
def test_a_prompt_is_scored_even_when_it_is_cached(engines, judge, length):
    for _ in range(2):
        check_scored(judge, ask_scored(engines, prompt(f"scored {length}", length), 1, KINDS[0]))


def test_a_grammar_follows_reasoning_that_is_cut_at_its_budget(engines):
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    rules = Rules(
        logit_bias=((THINK, 100), (END_THINK, -100)),
        frequency_penalty=2,
        grammar=LLMatcher.grammar_from_json_schema(schema | {"additionalProperties": False}),
        reasoning=Reasoning(start=(THINK,), end=(END_THINK,), max_tokens=12),
    )
    tokens = engines.ask(list(b"Well?\n"), 400, rules=rules, stop_token_ids=frozenset([EOS])).result()
    assert (tokens[0], tokens.index(END_THINK), tokens[-1]) == (THINK, 13, EOS)
    assert json.loads(bytes(tokens[14:-1]))["sure"] in (True, False)


@pytest.mark.parametrize("name", DEAD_ENDS)
def test_a_dead_end_fails_its_own_sequence_and_no_other(engines, judge, name):
    _, rules, message = DEAD_ENDS[name]
    neighbour = ask_scored(engines, prompt(name, 20), 30, KINDS[3])
    stuck = engines.ask(prompt("stuck", 20), 400, rules=rules, stop_token_ids=frozenset([EOS]))
    stuck.result()
    assert message in stuck.dead_end
    check_scored(judge, neighbour)


@pytest.mark.parametrize("kind", [KINDS[1], KINDS[3]], ids=["penalties", "grammar"])
def test_a_sequence_that_migrates_and_resumes_has_the_same_tokens_and_logprobs(engines, judge, kind):
    answer = ask_scored(engines, prompt(str(kind), 40), 100, kind).after(10)
    answer.fields["prompt_logprobs"] = None  # A router asks for them only until it has them all.
    engines.migrate(answer, 1)
    assert answer.node is engines.nodes[1]
    assert answer.borrowed >= 32
    engines.resume(answer.after(len(answer.tokens) + 10), 0)
    check_scored(judge, answer)
