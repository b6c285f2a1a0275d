"""Drafts on real processes: the text, the logprobs and the cache are as without them."""

import json
import os
import random
import re
from pathlib import Path
from urllib.request import urlopen

import pytest
from llguidance import LLMatcher

from pdserve.common.sampling import Rules
from tests.support.backends import CPU
from tests.support.client import post, wait_until
from tests.support.cluster import Cluster, pdctl, up
from tests.support.etcd import Etcd
from tests.support.judge import Judge, ScoredAnswer
from tests.support.oracle import Oracle
from tests.support.rules import write_byte_model

NGRAM = '--speculative-config={"method": "ngram", "num_speculative_tokens": 5}'
EAGER = {"PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).with_name("eager")), os.getenv("PYTHONPATH")]))}
ITEMS = r"(an item [a-c]{1,2}; ){100}"
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1}
# Each makes runs that drafts can follow, and ends them by a rule, which must hold in the middle of a step.
KINDS = [
    (PENALTIES | {"logit_bias": {"65": 20}}, Rules(((65, 20),), **PENALTIES)),
    ({"logit_bias": {"97": 30}, "bad_words": ["a" * 12]}, Rules(((97, 30),), bad_words=((97,) * 12,))),
    (
        {"ignore_eos": False, "min_tokens": 45, "logit_bias": {"2": 60, "98": 30}},
        Rules(((2, 60), (98, 30)), min_tokens=45),
    ),
    ({"guided_regex": ITEMS}, Rules(grammar=LLMatcher.grammar_from_regex(ITEMS))),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model, CPU)


@pytest.fixture(scope="module")
def router(tmp_path_factory, model):
    """A prefill node, and a decode node of two ranks whose pool holds 512 tokens."""
    folder = tmp_path_factory.mktemp("drafting")
    with Etcd(folder) as etcd, Cluster(folder, etcd, model) as cluster:
        small = ["--num-gpu-blocks-override=32", "--tensor-parallel-size=2"]
        nodes = cluster.node("prefill", NGRAM, env=EAGER), cluster.node("decode", NGRAM, *small, env=EAGER)
        endpoint = cluster.serve(*nodes)
        endpoint.prefiller, endpoint.decoder = nodes
        yield endpoint
        assert not [process.log for process in cluster.processes if "Traceback" in process.log]


def total(router, name):
    router.settled()
    with urlopen(f"{router.url}/metrics") as page:
        return sum(map(float, re.findall(rf"^vllm:{name}_total{{.*}} (.+)", page.read().decode(), re.MULTILINE)))


def accepted(router):
    return total(router, "spec_decode_num_accepted_tokens")


def complete(router, **body):
    connection = post(router.url, body | {"return_token_ids": True})
    try:
        return json.load(connection.getresponse())
    finally:
        connection.close()


@pytest.mark.parametrize("kind", KINDS, ids=["penalties", "bad_words", "min_tokens", "grammar"])
def test_rules_and_logprobs_hold_at_each_drafts_position(router, judge, prompt, kind):
    before = accepted(router)
    judge.check(ScoredAnswer(router.url, prompt(30), 100, kind))
    assert accepted(router) > before


def test_streams_that_outgrow_the_pool_keep_their_text(router, judge, prompt):
    complete(router, prompt=[5], guided_regex="a")  # With the vocabulary loaded, all run side by side.
    for answer in [ScoredAnswer(router.url, prompt(60), 300, KINDS[n], seed) for seed, n in enumerate([0, 1, 3])]:
        judge.check(answer)
    drafts, tokens = (total(router, f"spec_decode_num_{name}") for name in ("drafts", "draft_tokens"))
    assert total(router, "num_preemptions") and 5 * drafts >= tokens > accepted(router)
    assert total(router, "spec_decode_num_accepted_tokens_per_pos") == accepted(router)


def test_stops_and_lengths_cut_a_run_of_right_drafts_in_each_choice(router):
    body = {"prompt": list(b"abcdefgh" * 4), "guided_regex": "(abcdefgh){3}abcdefgX(abcdefgh){9}", "n": 2}
    before, text = accepted(router), "abcdefgh" * 3 + "abcdefgX"
    for fields, expected in (({"max_tokens": 21}, text[:21]), ({"max_tokens": 90, "stop": "Xabc"}, text[:-1])):
        assert [choice["text"] for choice in complete(router, **body, **fields)["choices"]] == [expected] * 2
    assert accepted(router) > before


def test_a_later_turn_finds_the_accepted_tokens_in_the_cache(router, model):
    oracle, tokens, before = Oracle(model), random.Random(0).choices(range(5, 250), k=20), accepted(router)
    first = complete(router, prompt=tokens, max_tokens=100, seed=1, guided_regex=ITEMS)
    tokens += first["choices"][0]["token_ids"]
    second = complete(router, prompt=tokens, max_tokens=40, temperature=0, ignore_eos=True)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 112
    assert oracle.agrees(tokens, second["choices"][0]["token_ids"]) and accepted(router) > before


def test_a_stream_with_drafts_migrates_and_resumes(router, judge, prompt):
    """It ends the prefill node, so it comes last of those that share the cluster."""
    first, second = router.decoder, router.prefiller
    answer = ScoredAnswer(router.url, prompt(5), 500, KINDS[3]).started(5)
    with first.frozen():
        router.set_role(second.id, "decode")
        router.drain(first.id)
    wait_until(lambda: router.count("migrated") or answer.ended, what="the migration")
    answer.started(len(answer.tokens) + 5)
    with second.frozen():
        router.set_role(first.id, "decode")
        second.kill()
    judge.check(answer)
    assert (router.count("migrated"), router.count("resumed")) == (1, 1)


def test_drafts_and_their_masks_go_behind_a_step_in_flight(tmp_path, model):
    """On the sim backend, which like cuda keeps two steps in flight."""
    with up(tmp_path, str(model), "--backend=sim", NGRAM, command="serve", env=EAGER) as endpoint:
        plain, ruled = endpoint.ask([7, 8], 200), endpoint.ask([5, 6], 200, guided_regex=ITEMS)
        assert re.match(r"(an item [a-c]{1,2}; ){15}", bytes(ruled.result()).decode()) and accepted(endpoint)
        # A single token has no drafts, and this backend's follows from the one before it.
        for position in range(1, 200, 20):
            assert endpoint.ask([7, 8, *plain.result()[:position]], 1).result() == [plain.tokens[position]]


@pytest.mark.parametrize(
    ("config", "message"), [('{"method": "eagle"}', "'eagle' is not supported"), ('{"method": "mtp"}', "mtp")]
)
def test_what_cannot_work_is_refused_at_start_up(model, config, message):
    result = pdctl("serve", model, "--backend=sim", "--port=0", f"--speculative-config={config}")
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
