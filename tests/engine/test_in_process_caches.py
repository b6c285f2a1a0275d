"""Every feature that moves or reuses KV, on real engines with one model of each kind of cache."""

from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from pdserve.common.sampling import Rules, Sampling
from tests.cluster.test_gpu import BF16_TOLERANCE
from tests.engine.test_in_process_rules import ask_scored, check_scored, prompt
from tests.reference.checkpoints import with_every_expert
from tests.support.backends import CPU, EVERYWHERE, blocks_for
from tests.support.engines import Engines
from tests.support.judge import Judge
from tests.support.oracle import FP32_TOLERANCE, Oracle
from tests.support.rules import write_byte_model

MODELS = {
    "windows": "gemma3",
    "only windows": "mistral",
    "sinks": "gpt_oss",
    "latent": "deepseek_v3",
    "state": "qwen3_5",
}
SAMPLED = Sampling(temperature=0.8, seed=7)
NGRAM = '{"method": "ngram", "num_speculative_tokens": 4}'
ITEMS = r"(an item [a-c]{1,2}; ){100}"
GRAMMAR = ({"guided_regex": ITEMS}, Rules(grammar=LLMatcher.grammar_from_regex(ITEMS)))


@pytest.fixture(scope="module", params=EVERYWHERE)
def where(request):
    return request.param


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory, where):
    """Two engines with drafts and a host tier, whose pools each hold about 500 tokens."""
    name = MODELS[request.param]
    folder = write_byte_model(
        tmp_path_factory.mktemp("model"), name, **({} if where == CPU else with_every_expert(name))
    )
    settings = {"num_gpu_blocks_override": blocks_for(folder, 512, where), "swap_space": 0.05}
    return SimpleNamespace(
        folder=folder,
        has_state=request.param == "state",
        engines=Engines(folder, count=2, where=where, speculative_config=NGRAM, **settings),
        oracle=Oracle(folder, where, FP32_TOLERANCE if where == CPU else BF16_TOLERANCE),
    )


@pytest.fixture
def engines(model):
    yield model.engines
    model.engines.settle()


def computed(engines):
    return sum(node.load.prompt_tokens_computed for node in engines.nodes)


def test_a_loan_and_a_later_turn_compute_each_token_about_once(model, engines):
    before = computed(engines)
    first = engines.ask(prompt("turns", 200), 70, SAMPLED, node=1, prefiller=0)
    assert model.oracle.agrees(first.prompt, first.result(), SAMPLED)
    assert first.borrowed == (176 if model.has_state else 199)
    assert computed(engines) - before == 200

    shared = first.prompt + first.tokens[:-3]
    second = engines.ask(shared + prompt("question", 40), node=0, holder=1)
    assert model.oracle.agrees(second.prompt, second.result())
    assert second.cached >= len(shared) - (64 if model.has_state else 16)


def test_a_stream_migrates_without_computing_its_prompt_again_and_resumes_from_nothing(model, engines):
    answer = engines.ask(prompt("moving", 220), 120, SAMPLED).after(40)
    before = computed(engines)
    engines.migrate(answer, 1)
    answer.after(len(answer.tokens) + 5)
    assert answer.node is engines.nodes[1]
    assert computed(engines) == before
    answer.salt = b"as on a node that has never seen it"
    engines.resume(answer, 0)
    assert model.oracle.agrees(answer.prompt, answer.result(), SAMPLED)
    assert computed(engines) == before + 220


def test_an_evicted_prompt_comes_back_from_the_host_tier(model, engines):
    tokens = prompt("evicted", 200)
    for other in (tokens, prompt(1, 400), prompt(2, 400)):
        engines.ask(other, 1).result()
    before = computed(engines)
    assert model.oracle.agrees(tokens, engines.ask(tokens).result())
    assert computed(engines) - before == (24 if model.has_state else 8)


@pytest.mark.slow
def test_drafts_grammars_and_prompt_logprobs_hold_through_preemptions(model, engines, where):
    node = engines.nodes[0]
    before = node.load
    answers = [ask_scored(engines, prompt(seed, 70), 90, GRAMMAR, seed) for seed in range(5)]
    judge = Judge(model.folder, where)
    for answer in answers[::2]:
        check_scored(judge, answer)
    engines.run_until(lambda: all(answer.is_done for answer in answers))
    load = node.load
    assert load.preemptions > before.preemptions
    assert load.draft_tokens - before.draft_tokens > sum(load.accepted_drafts) - sum(before.accepted_drafts) > 0
