"""Engines in this process whose pools are too small for their work, or which cache nothing."""

import random

from tests.engine.test_in_process_rules import prompt
from tests.support.engines import Engines


def test_engines_with_full_pools_borrow_from_each_other_without_deadlock(tiny_model, oracle):
    engines = Engines(tiny_model, count=2, num_gpu_blocks_override=24)
    rng = random.Random(0)
    answers = []
    for number in range(20):
        borrower = number // 5 % 2
        tokens = prompt(number, rng.randint(1, 250))
        answers.append(engines.ask(tokens, rng.randint(1, 60), node=borrower, prefiller=1 - borrower))
    for answer in answers:
        assert oracle.agrees(answer.prompt, answer.result())
    assert {answer.node for answer in answers if answer.borrowed} == set(engines.nodes)
    engines.settle()


def test_an_evicted_prefix_comes_back_from_the_host_tier(tiny_model, oracle):
    engines = Engines(tiny_model, num_gpu_blocks_override=24, swap_space=0.01)
    tokens = prompt("evicted", 200)
    for other in (tokens, prompt(1, 380), prompt(2, 380)):
        engines.ask(other, 1).result()
    before = engines.nodes[0].load.prompt_tokens_computed
    assert oracle.agrees(tokens, engines.ask(tokens).result())
    assert engines.nodes[0].load.prompt_tokens_computed - before == 200 % 16


def test_without_a_prefix_cache_every_prompt_is_computed_and_lent_whole(tiny_model, oracle):
    engines = Engines(tiny_model, count=2, enable_prefix_caching=False)
    for _ in range(2):
        answer = engines.ask(prompt("uncached", 70), node=1, prefiller=0)
        assert oracle.agrees(answer.prompt, answer.result())
        assert answer.borrowed == 69
    assert [node.load.prompt_tokens_computed for node in engines.nodes] == [2 * 69, 2]
    engines.settle()
