"""Drafts on real processes: the text, the logprobs and the cache are as without them.

What needs only engines is in tests/engine/test_in_process_drafts.py.
"""

import json
import re
from urllib.request import urlopen

import pytest

from tests.engine.test_in_process_drafts import ITEMS, KINDS
from tests.support.backends import CPU
from tests.support.client import post, wait_until
from tests.support.cluster import checked_cluster, up
from tests.support.judge import Judge, ScoredAnswer
from tests.support.refusals import refused_pdctl
from tests.support.rules import write_byte_model

NGRAM = '--speculative-config={"method": "ngram", "num_speculative_tokens": 5}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model, CPU)


@pytest.fixture(scope="module")
def router(tmp_path_factory, model):
    """A prefill node, and a decode node of two ranks whose pool holds 512 tokens."""
    with checked_cluster(tmp_path_factory.mktemp("drafting"), model) as cluster:
        small = ["--num-gpu-blocks-override=32", "--tensor-parallel-size=2"]
        prefiller = cluster.node("prefill", NGRAM, sabotage="free_drafts,slow")
        decoder = cluster.node("decode", NGRAM, *small, sabotage="free_drafts,slow")
        endpoint = cluster.serve(prefiller, decoder)
        endpoint.prefiller = prefiller
        endpoint.decoder = decoder
        yield endpoint


@pytest.fixture(scope="module")
def sim_router(tmp_path_factory, model):
    """One node on the sim backend, which like cuda keeps two steps in flight."""
    flags = [str(model), "--backend=sim", NGRAM]
    with up(tmp_path_factory.mktemp("sim"), *flags, command="serve", sabotage="free_drafts") as endpoint:
        yield endpoint
        assert "Traceback" not in endpoint.process.log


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


@pytest.mark.slow
def test_streams_that_outgrow_the_pool_keep_their_text(router, judge, prompt):
    complete(router, prompt=[5], guided_regex="a")  # With the vocabulary loaded, all run side by side.
    names = ["penalties", "bad_words", "grammar"]
    for answer in [ScoredAnswer(router.url, prompt(60), 300, KINDS[name], seed) for seed, name in enumerate(names)]:
        judge.check(answer)
    drafts, tokens = (total(router, f"spec_decode_num_{name}") for name in ("drafts", "draft_tokens"))
    assert total(router, "num_preemptions") and 5 * drafts >= tokens > accepted(router)
    assert total(router, "spec_decode_num_accepted_tokens_per_pos") == accepted(router)


@pytest.mark.slow
def test_a_stream_with_drafts_migrates_and_resumes(router, judge, prompt):
    """It ends the prefill node, so it comes last of those that share the cluster."""
    first, second = router.decoder, router.prefiller
    answer = ScoredAnswer(router.url, prompt(5), 500, KINDS["grammar"]).started(5)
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


def test_stops_and_lengths_cut_a_run_of_right_drafts_in_each_choice(sim_router):
    body = {"prompt": list(b"abcdefgh" * 4), "guided_regex": "(abcdefgh){3}abcdefgX(abcdefgh){9}", "n": 2}
    before, text = accepted(sim_router), "abcdefgh" * 3 + "abcdefgX"
    for fields, expected in (({"max_tokens": 21}, text[:21]), ({"max_tokens": 90, "stop": "Xabc"}, text[:-1])):
        assert [choice["text"] for choice in complete(sim_router, **body, **fields)["choices"]] == [expected] * 2
    assert accepted(sim_router) > before


def test_drafts_and_their_masks_go_behind_a_step_in_flight(sim_router):
    before = accepted(sim_router)
    plain = sim_router.ask([7, 8], 200)
    ruled = sim_router.ask([5, 6], 200, guided_regex=ITEMS)
    assert re.match(r"(an item [a-c]{1,2}; ){15}", bytes(ruled.result()).decode())
    assert accepted(sim_router) > before
    # A single token has no drafts, and this backend's follows from the one before it.
    for position in range(1, 200, 20):
        assert sim_router.ask([7, 8, *plain.result()[:position]], 1).result() == [plain.tokens[position]]
    assert total(sim_router, "spec_decode_num_accepted_tokens_per_pos") == accepted(sim_router)


@pytest.mark.parametrize(
    ("config", "message"), [('{"method": "eagle"}', "'eagle' is not supported"), ('{"method": "mtp"}', "mtp")]
)
def test_what_cannot_work_is_refused_at_start_up(model, config, message):
    result = refused_pdctl("serve", model, "--backend=sim", "--port=0", f"--speculative-config={config}")
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr
