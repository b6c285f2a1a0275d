"""Drafters, their settings, and when the scheduler uses them. test_policy.py has them in its random walks."""

import json
import random
import re

import pytest

from pdserve.common.errors import UserError
from pdserve.common.steptime import ITL_AIM, StepTime
from pdserve.engine import messages
from pdserve.engine.speculation.config import read_speculation
from pdserve.engine.speculation.mtp import Mtp
from pdserve.engine.speculation.ngram import Ngram
from pdserve.engine.step import work_of
from tests.support import fake_device as policy
from tests.support.fake_device import B, Foresight, Node


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"method": "ngram"}, ("ngram", 8, 128, (2, 5))),
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}, ("ngram", 3, 128, (1, 1))),
        ({"model": "[ngram]", "prompt_lookup_min": 7, "disable_by_batch_size": 4}, ("ngram", 8, 4, (7, 7))),
        ({"method": "ngram_match", "max_ngram_size": 9, "min_ngram_size": 3, "model": None}, ("ngram", 8, 128, (3, 9))),
        ({"method": "ernie_mtp"}, ("mtp", 1, 128, None)),
        ({"method": "qwen3_next_mtp"}, ("mtp", 1, 128, None)),
        (
            {"method": "mtp", "num_model_steps": 2, "mtp_strategy": "default", "model": "m/mtp"},
            ("mtp", 2, 128, "m/mtp"),
        ),
    ],
)
def test_the_keys_of_both_peers_are_read(config, expected):
    read = read_speculation(json.dumps(config))
    own_settings = read.model if read.in_model else read.match_lengths()
    assert (read.method, read.tokens, read.disable_by_batch_size, own_settings) == expected


@pytest.mark.parametrize("text", [None, "{}", '{"method": null}'])
def test_an_empty_config_means_no_drafts(text):
    assert read_speculation(text) is None


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{method: ngram}", "JSON is malformed"),
        pytest.param('{"a":' * 100_000, "a JSON object", id="bottomless"),
        ('"ngram"', "a JSON object"),
        ('{"method": "ngram", "num_speculative_tokens": NaN}', "JSON is malformed"),
        ('{"model": "small/llama"}', "draft model is not"),
        ('{"method": "eagle3"}', "'eagle3' is not supported"),
        ('{"method": ["ngram"]}', "['ngram'] is not supported"),
        ('{"method": "ngram", "model": "small/llama"}', "ngram: Object contains unknown field `model`"),
        ('{"method": "mtp", "prompt_lookup_max": 4}', "mtp: Object contains unknown field `prompt_lookup_max`"),
        ('{"method": "mtp", "mtp_strategy": "with_ngram"}', "'with_ngram' is not supported"),
        ('{"method": "mtp", "num_speculative_tokens": 5, "num_model_steps": 2}', "must not differ"),
        ('{"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}', "longer than the longest"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', ">= 1 - at `$.num_speculative_tokens`"),
        ('{"method": "ngram", "num_speculative_tokens": 17}', "<= 16 - at `$.num_speculative_tokens`"),
        *(
            (f'{{"method": "ngram", "num_speculative_tokens": {bad}}}', f"got `{kind}` - at `$.num_speculative_tokens`")
            for bad, kind in (("true", "bool"), ("2.5", "float"), ('"4"', "str"), ("[1]", "array"))
        ),
    ],
)
def test_what_is_wrong_or_unsupported_is_named(text, named):
    with pytest.raises(UserError, match=f"^--speculative-config: .*{re.escape(named)}"):
        read_speculation(text)


def continuations(tokens, shortest, longest, count):
    """By brute force: what follows each of the longest matches."""
    for size in range(longest, shortest - 1, -1):
        if ends := [end for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]]:
            return [(tokens[end:] * count)[:count] for end in ends]
    return [[]]


@pytest.mark.parametrize("alphabet", [[0, 1], [7, 300, 0xD800, 0xDC00, 151_000], range(12)])
def test_ngram_drafts_follow_a_longest_match_however_the_tokens_come(alphabet):
    for seed in range(30):
        rng = random.Random(seed)
        shortest, longest = sorted(rng.choices(range(1, 7), k=2))
        drafter, tokens = (
            Ngram(prompt_lookup_min=shortest, prompt_lookup_max=longest).drafter(),
            rng.choices(alphabet, k=rng.randint(1, 30)),
        )
        for _ in range(40):
            drafts, grades = drafter.guess(tokens, 4)
            assert drafts in continuations(tokens, shortest, longest, 4) and len(grades) == len(drafts)
            tokens += drafts[: rng.randint(0, 4)] + rng.choices(alphabet, k=rng.randint(0, 1))


def serve(speculation, streams=1, tokens=400, true_time=None, step_time=None, **fields):
    """Returns the node and its steps. `true_time` gives a step's duration, against the scheduler's first model."""
    node = Node(blocks=streams * (tokens + 40) // B, budget=512, max_seqs=streams, speculation=speculation)
    node.scheduler.step_time, steps = step_time or StepTime(0.005, 0.001, 25e-6), []
    for number in range(streams):
        node.generate(number, [number % 200 + 1, 5], tokens, **fields)
    while (step := node.schedule()) or node.scheduler.in_flight:
        if step:
            steps.append(step)
        else:
            node.finish_step(true_time and true_time(node.scheduler.in_flight[0]))
    return node, steps


def drafts_in(steps):
    return sum(item.drafts for step in steps for item in step)


@pytest.mark.parametrize("speculation", [Foresight(num_speculative_tokens=4), Mtp(num_speculative_tokens=4)])
def test_right_drafts_save_steps_and_are_counted_as_the_decodes_they_stand_for(speculation):
    (node, steps), (plain, _) = serve(speculation, 3), serve(None, 3)
    load, expected = node.scheduler.load(), plain.scheduler.load()
    assert len(steps) < 400 / 2.5
    assert (load.decode_tokens, load.decode_keys) == (expected.decode_tokens, expected.decode_keys)
    assert load.draft_tokens == drafts_in(steps) and load.drafts == sum(i.drafts > 0 for s in steps for i in s)
    assert sum(load.accepted_drafts) == 3 * 400 - sum(map(len, steps))
    assert load.accepted_drafts == sorted(set(load.accepted_drafts), reverse=True)


@pytest.mark.parametrize("speculation", [Foresight(num_speculative_tokens=4), Mtp(num_speculative_tokens=4)])
def test_drafting_stops_while_drafts_miss_and_returns_when_they_hit(speculation, monkeypatch):
    foresee = policy.foresee
    monkeypatch.setattr(policy, "foresee", lambda t, count: [99] * count if len(t) < 300 else foresee(t, count))
    _, steps = serve(speculation, tokens=900)
    missing = [item for (item,) in steps if 30 < item.start < 300]
    assert not drafts_in([missing]) and sum(item.propose > 0 for item in missing) < 10
    assert sum(item.feed >= 0 for item in missing) > 250  # Steps overlap again.
    assert sum(item.start > 700 for (item,) in steps) < 200 / 2.5


def test_a_batch_that_is_bound_by_arithmetic_or_above_the_limit_has_no_drafts():
    for speculation, token_s, drafts in (
        (Foresight(num_speculative_tokens=4, disable_by_batch_size=40), 1e-5, True),
        (Foresight(num_speculative_tokens=4, disable_by_batch_size=39), 1e-5, False),
    ):
        _, steps = serve(speculation, 40, 12, step_time=StepTime(0.005, 0.001, token_s))
        assert bool(drafts_in(steps)) == drafts
    assert not drafts_in(
        serve(
            Foresight(num_speculative_tokens=4, disable_by_batch_size=40),
            40,
            12,
            step_time=StepTime(0.005, 0.001, 1e-3),
        )[1]
    )


def test_drafts_that_cost_more_than_the_model_says_are_soon_dropped():
    _, steps = serve(Foresight(num_speculative_tokens=4), true_time=lambda step: 0.005 * (1 + 4 * bool(step[0].drafts)))
    assert drafts_in(steps[:3]) and drafts_in(steps[len(steps) // 2 :]) < 60


@pytest.mark.parametrize("speculation", [Foresight(num_speculative_tokens=8), Mtp(num_speculative_tokens=8)])
def test_drafts_keep_a_step_within_the_itl_target(speculation):
    def longest_s(itl_target_s):
        model = StepTime(0.005, 0.004, 2e-4)
        _, steps = serve(speculation, 4, 60, step_time=model, itl_target_s=itl_target_s)
        assert drafts_in(steps)
        return max(model.predict_s(work_of(step)) for step in steps)

    assert longest_s(0.008) <= 0.008 * ITL_AIM < longest_s(0.0)


def test_a_stop_token_among_right_drafts_ends_the_sequence_there():
    for prompt in range(1, 40):
        node = Node(blocks=64, speculation=Foresight(num_speculative_tokens=6))
        node.generate(1, [prompt], 200, stop_token_ids=frozenset([policy.STOP]))
        node.run()
        sampled = [event for event in node.lifecycle.events if isinstance(event, messages.Sampled)]
        assert [prompt, *(event.token for event in sampled)] == policy.expected_answer([prompt], 201)
        assert [event.last for event in sampled] == [False] * (len(sampled) - 1) + [True]


def test_with_a_prediction_layer_a_block_is_shared_only_if_the_token_after_it_is_the_same():
    node = Node(blocks=32, speculation=Mtp(num_speculative_tokens=1))
    for number, tail in enumerate([[1], [1, 9], [2]]):
        node.generate(number, [5] * 2 * B + tail, 1)
        node.run()
    assert [e for e in node.lifecycle.events if isinstance(e, messages.Cached)] == [
        messages.Cached(1, 2 * B),
        messages.Cached(2, B),
    ]


def test_routers_hear_of_such_a_block_by_its_own_tokens_until_its_last_variant_goes():
    node, plain = Node(blocks=3, speculation=Mtp(num_speculative_tokens=1)), Node()
    for number, following in enumerate([1, 2]):
        for each in (node, plain):
            each.generate(number, [5] * B + [following], 1)
            each.run()
    known = plain.cache.take_changes()
    assert node.cache.take_changes() == known
    node.cache.pool.take(2)
    assert node.cache.take_changes() == known
    node.cache.pool.take(1)
    assert node.cache.take_changes() == messages.CacheChanged([], known.cached)
