"""Rules, logprobs and cache salts across prefill and decode nodes, whatever befalls a stream on its way.

The quick tests of the same behaviour are in tests/engine/test_in_process_rules.py.
"""

import json
import random
import re
from urllib.request import urlopen

import psutil
import pytest

from tests.engine.test_in_process_rules import DEAD_ENDS, KINDS, WORDS
from tests.support.backends import CPU, CUDA, ON_GPUS
from tests.support.client import post, wait_for_more, wait_until
from tests.support.cluster import TINY_FLAGS, checked_cluster, up
from tests.support.judge import Judge, ScoredAnswer
from tests.support.rules import END_THINK, THINK, write_byte_model

# The first start on a GPU compiles kernels for minutes.
ON_CUDA = pytest.param(
    CUDA, id="cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(1500), pytest.mark.xdist_group("rules")]
)
BACKENDS = [pytest.param(CPU, id="paddle", marks=pytest.mark.slow), *(ON_CUDA for each in ON_GPUS if each.id == "cuda")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module", params=BACKENDS)
def where(request):
    return request.param


@pytest.fixture(scope="module")
def judge(model, where):
    return Judge(model, where)


@pytest.fixture(scope="module")
def small_pair(tmp_path_factory, model, where):
    """Its pools hold 1,024 tokens, and every prompt is sent to the prefill node."""
    flags = [*TINY_FLAGS, f"--backend={where['backend']}", "--num-gpu-blocks-override=64", "--max-num-seqs=8"]
    flags += ["--decode-tensor-parallel-size=2"] * (where == CPU)  # so that the rules are also tried with ranks
    flags += [f"--model={model}", "--remote-prefill-min-tokens=0"]
    with up(tmp_path_factory.mktemp("pair"), *flags, timeout_s=120 if where == CPU else 1200) as endpoint:
        yield endpoint
        endpoint.settled()
        assert "Traceback" not in endpoint.process.log


def complete(endpoint, route="/v1/completions", **body):
    connection = post(endpoint.url, body, route)
    try:
        return json.load(connection.getresponse())
    finally:
        connection.close()


def ask_every_kind(endpoint, max_tokens):
    prompts = [random.Random(seed).choices(range(5, 250), k=70) for seed in range(len(KINDS))]
    return [
        ScoredAnswer(endpoint.url, prompt, max_tokens, kind, seed)
        for seed, (prompt, kind) in enumerate(zip(prompts, KINDS, strict=True))
    ]


def test_rules_and_logprobs_outlast_preemption(small_pair, judge):
    complete(small_pair, prompt=[5], guided_regex="a")  # With the vocabulary loaded, all run side by side.
    answers = ask_every_kind(small_pair, 400)
    for answer in answers:
        judge.check(answer)
    assert re.match(r"([a-z]{1,6} ){50}", bytes(answers[3].tokens).decode())
    assert b"ab" not in bytes(answers[2].tokens) and len(answers[2].tokens) > 60
    small_pair.settled()
    with urlopen(f"{small_pair.url}/metrics") as page:
        assert re.search(r"^vllm:num_preemptions\S* [1-9]", page.read().decode(), re.MULTILINE)


@pytest.mark.parametrize("length", [1, 2, 16, 17, 1024])
def test_a_prompt_is_scored_with_no_answer_even_when_it_is_cached(small_pair, judge, prompt, length):
    tokens = prompt(length)
    for _ in range(2):
        judge.check(ScoredAnswer(small_pair.url, tokens, 0, KINDS[0]))


def test_each_choice_has_its_own_state_and_the_prompt_is_computed_once(small_pair, prompt):
    body = {"prompt": prompt(97), "max_tokens": 30, "seed": 1, "logprobs": 1, "return_token_ids": True} | KINDS[3][0]
    with small_pair.measuring() as work:
        choices = complete(small_pair, n=3, **body)["choices"]
    assert sum(tokens for tokens, _ in work.values()) < 96 + 3 + 16
    assert len({choice["text"] for choice in choices}) == 3
    for choice in choices:
        assert re.fullmatch(r"([a-z]{1,6} )*[a-z]{0,6}", choice["text"])
        assert len(choice["logprobs"]["token_logprobs"]) == 30


def test_only_requests_with_the_same_salt_share_kv_on_any_node(small_pair, prompt):
    tokens = prompt(100)

    def cached_and_computed(salt):
        with small_pair.measuring() as work:
            usage = complete(small_pair, prompt=tokens, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"], sum(computed for computed, _ in work.values())

    assert [cached_and_computed(salt) for salt in ("", "a", "b", "a", "")] == [(0, 100)] * 3 + [(96, 4)] * 2
    # This fills the decode node's pool, and is computed there, so only the prefill node still has the prefix.
    complete(small_pair, prompt=prompt(1024), max_tokens=0, prompt_logprobs=0)
    assert cached_and_computed("b") == (96, 4)


def test_a_grammar_follows_reasoning_that_is_cut_at_its_budget(small_pair):
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    (choice,) = complete(
        small_pair,
        "/v1/chat/completions",
        messages=[{"role": "user", "content": "Well?"}],
        guided_json=schema | {"additionalProperties": False},
        reasoning_max_tokens=12,
        logit_bias={THINK: 100, END_THINK: -100},
        frequency_penalty=2,
        seed=0,
        return_token_ids=True,
    )["choices"]
    assert (choice["token_ids"][0], choice["token_ids"].index(END_THINK)) == (THINK, 13)
    assert json.loads(choice["message"]["content"])["sure"] in (True, False) and choice["finish_reason"] == "stop"


@pytest.mark.parametrize("name", DEAD_ENDS)
def test_a_dead_end_fails_its_own_request_and_no_other(small_pair, judge, prompt, name):
    fields, _, message = DEAD_ENDS[name]
    neighbour = ScoredAnswer(small_pair.url, prompt(20), 100, KINDS[3])
    error = complete(small_pair, prompt=prompt(20), max_tokens=800, **fields)["error"]
    assert message in error["message"] and error["type"] == "invalid_request_error"
    judge.check(neighbour)


@pytest.mark.slow
def test_a_stream_that_migrates_and_resumes_has_the_same_tokens_and_logprobs(tmp_path, model):
    with checked_cluster(tmp_path, model) as cluster:
        prefiller, first, second = (cluster.node(role, sabotage="slow") for role in ("prefill", "decode", "prefill"))
        router = cluster.serve(prefiller, first, second)
        kinds = [KINDS[1], KINDS[3]]
        answers = [ScoredAnswer(router.url, list(range(9, 50 + n)), 300, kind) for n, kind in enumerate(kinds)]
        for answer in answers:
            answer.started(10)
        router.set_role(second.id, "decode")
        router.drain(first.id)
        wait_until(lambda: router.count("migrated") == len(answers), what="the migrations")
        wait_for_more(answers, 10)
        second.kill()
        judge = Judge(model, CPU)
        for answer in answers:
            judge.check(answer)
        assert router.count("resumed") == len(answers)
        router.settled()


@pytest.fixture(scope="module")
def sim_router(tmp_path_factory, model):
    """One node on the sim backend, which like cuda has a step in flight behind the one that waits for masks."""
    with up(tmp_path_factory.mktemp("sim"), str(model), "--backend=sim", command="serve") as endpoint:
        yield endpoint


def test_a_dead_end_reaches_the_client_as_a_fault_of_its_request(sim_router):
    fields, _, message = DEAD_ENDS["banned"]
    error = complete(sim_router, prompt=[5, 6], max_tokens=20, **fields)["error"]
    assert message in error["message"] and error["type"] == "invalid_request_error"


def test_a_stream_goes_on_while_its_neighbours_grammar_is_held_up(sim_router):
    ruled = sim_router.ask([5, 6], 200, guided_regex=WORDS).started(20)
    (process,) = [
        child
        for child in psutil.Process(sim_router.process.popen.pid).children(recursive=True)
        if "pdserve.engine.logits.matcher" in child.cmdline()
    ]
    process.suspend()
    assert len(sim_router.ask([7, 8], 50).result()) == 50 and not ruled.ended
    process.kill()
    assert ruled.result() == sim_router.ask([5, 6], 200, guided_regex=WORDS).result()
    assert re.fullmatch(r"([a-z]{1,6} )*[a-z]{0,6}", bytes(ruled.tokens).decode())
    sim_router.settled()


def test_a_chat_from_cut_token_ids_keeps_to_its_allowed_tokens_and_both_limits(small_pair, prompt):
    answer = complete(
        small_pair,
        "/v1/chat/completions",
        prompt_token_ids=[*prompt(1500), THINK],
        truncate_prompt_tokens=-1,
        max_tokens=400,
        allowed_token_ids=list(b"xyz"),
        reasoning_max_tokens=6,
        response_max_tokens=4,
        n=2,
    )
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (1024 - 400, 2 * (6 + 1 + 4))
    for choice in answer["choices"]:
        assert re.fullmatch("[xyz]{6}", choice["message"]["reasoning_content"])
        assert re.fullmatch("[xyz]{4}", choice["message"]["content"])
        assert choice["finish_reason"] == "length"
