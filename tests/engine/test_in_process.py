"""Real engines that run in this process through `tick()`, and lend to each other."""

import random

import pytest

from pdserve.common.sampling import Sampling
from tests.support.engines import Engines

SAMPLED = Sampling(temperature=0.8, seed=7)


def prompt(seed, length):
    return random.Random(seed).choices(range(4, 200), k=length)


@pytest.fixture(scope="module")
def two_engines(tiny_model):
    return Engines(tiny_model, count=2)


@pytest.fixture
def engines(two_engines):
    yield two_engines
    two_engines.settle()


def test_one_engine_answers_a_batch(engines, oracle):
    answers = [engines.ask(prompt(length, length), 10, SAMPLED) for length in (1, 16, 150)]
    for answer in answers:
        assert len(answer.result()) == 10
        assert oracle.agrees(answer.prompt, answer.tokens, SAMPLED)


def test_a_borrower_computes_only_the_last_token_of_its_prompt(engines, oracle):
    before = engines.nodes[1].load.prompt_tokens_computed
    answer = engines.ask(prompt("loan", 150), node=1, prefiller=0)
    assert oracle.agrees(answer.prompt, answer.result())
    assert answer.borrowed == 149
    assert engines.nodes[1].load.prompt_tokens_computed - before == 1


@pytest.mark.parametrize(("salt", "cached"), [(b"", 64), (b"other", 0)])
def test_a_cached_prefix_is_lent_only_for_the_same_salt(engines, oracle, salt, cached):
    tokens = prompt(salt, 70)
    engines.ask(tokens, 1).result()
    answer = engines.ask(tokens, node=1, holder=0, salt=salt)
    assert oracle.agrees(tokens, answer.result())
    assert answer.borrowed == answer.cached == cached


def test_an_answer_goes_on_through_a_migration_and_a_resume(engines, oracle):
    answer = engines.ask(prompt("moving", 40), 150, SAMPLED).after(5)
    engines.migrate(answer, 1)
    assert answer.node is engines.nodes[1]
    assert answer.borrowed >= 32
    engines.resume(answer.after(len(answer.tokens) + 5), 0)
    assert len(answer.result()) == 150
    assert oracle.agrees(answer.prompt, answer.tokens, SAMPLED)


def test_a_small_pool_preempts_and_the_answers_stay_right(tiny_model, oracle):
    engines = Engines(tiny_model, num_gpu_blocks_override=10)
    answers = [engines.ask(prompt(number, 20), 60, SAMPLED) for number in range(3)]
    assert all(oracle.agrees(answer.prompt, answer.result(), SAMPLED) for answer in answers)
    assert engines.nodes[0].load.preemptions
    engines.settle()
