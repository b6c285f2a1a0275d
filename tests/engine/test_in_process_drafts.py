"""N-gram drafts on engines in this process: the text, the logprobs and the cache are as without them."""

import pytest
from llguidance import LLMatcher

from pdserve.common.sampling import Rules, Sampling
from tests.engine.test_in_process_rules import ask_scored, check_scored, load_vocabulary, prompt
from tests.reference.checkpoints import EOS
from tests.support.backends import CPU
from tests.support.engines import Engines
from tests.support.judge import Judge
from tests.support.oracle import Oracle
from tests.support.rules import write_byte_model

NGRAM = '{"method": "ngram", "num_speculative_tokens": 5}'
ITEMS = r"(an item [a-c]{1,2}; ){100}"
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1}
# Each kind makes runs that drafts can follow, and ends them by a rule, which must hold in the middle of a step.
KINDS = {
    "penalties": (PENALTIES | {"logit_bias": {"65": 20}}, Rules(((65, 20),), **PENALTIES)),
    "bad_words": ({"logit_bias": {"97": 30}, "bad_words": ["a" * 12]}, Rules(((97, 30),), bad_words=((97,) * 12,))),
    "min_tokens": (
        {"ignore_eos": False, "min_tokens": 45, "logit_bias": {"2": 60, "98": 30}},
        Rules(((2, 60), (98, 30)), min_tokens=45),
    ),
    "allowed": ({"allowed_token_ids": [97, 98]}, Rules(allowed_tokens=(97, 98))),
    "grammar": ({"guided_regex": ITEMS}, Rules(grammar=LLMatcher.grammar_from_regex(ITEMS))),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model, CPU)


@pytest.fixture(scope="module")
def drafting_engines(model):
    """Each pool holds 320 tokens."""
    return Engines(model, count=2, num_gpu_blocks_override=20, speculative_config=NGRAM)


@pytest.fixture
def engines(drafting_engines):
    """Every test must have some of its drafts accepted, or it would show nothing."""

    def count_accepted():
        return sum(sum(node.load.accepted_drafts) for node in drafting_engines.nodes)

    before = count_accepted()
    yield drafting_engines
    drafting_engines.settle()
    assert count_accepted() > before


@pytest.mark.parametrize("name", KINDS)
def test_rules_and_logprobs_hold_at_each_draft_s_position(engines, judge, name):
    check_scored(judge, ask_scored(engines, prompt(name, 30), 100, KINDS[name]))


def test_sequences_that_outgrow_the_pool_keep_their_text(engines, judge):
    load_vocabulary(engines, node=0)
    names = ["penalties", "bad_words", "grammar"]
    answers = [ask_scored(engines, prompt(seed, 60), 150, KINDS[name], seed) for seed, name in enumerate(names)]
    for answer in answers:
        check_scored(judge, answer)
    load = engines.nodes[0].load
    assert load.preemptions
    assert 5 * load.drafts >= load.draft_tokens > sum(load.accepted_drafts)


def test_a_later_turn_finds_the_accepted_tokens_in_the_cache(engines, model):
    _, rules = KINDS["grammar"]
    first = engines.ask(
        prompt("turns", 20),
        100,
        Sampling(1.0, seed=1),
        node=1,
        prefiller=0,
        rules=rules,
        stop_token_ids=frozenset([EOS]),
    )
    second = engines.ask(first.prompt + first.result(), 40, node=1, prefiller=0)
    assert Oracle(model).agrees(second.prompt, second.result())
    assert second.cached == 112


def test_a_sequence_with_drafts_migrates_and_resumes(engines, judge):
    load_vocabulary(engines, node=1)
    answer = ask_scored(engines, prompt("moving", 20), 200, KINDS["grammar"]).after(30)
    answer.fields["prompt_logprobs"] = None  # A router asks for them only until it has them all.
    engines.migrate(answer, 1)
    assert answer.node is engines.nodes[1]
    engines.resume(answer.after(len(answer.tokens) + 30), 0)
    check_scored(judge, answer)
