"""The scheduler, admission, cache and loans, driven at random against a model whose KV can be checked exactly."""

import random

import pytest

from pdserve.common.cache_shape import FULL_CACHE, CacheShape
from pdserve.common.prompt import Prompt
from pdserve.common.settings import Role
from pdserve.engine import messages
from pdserve.engine.speculation.mtp import Mtp
from tests.support.fake_device import B, Foresight, Node, TwoNodes, successor

SPECULATIONS = [
    Foresight(num_speculative_tokens=2, disable_by_batch_size=4),
    Foresight(num_speculative_tokens=7, disable_by_batch_size=4),
    Mtp(num_speculative_tokens=1, disable_by_batch_size=4),
    Mtp(num_speculative_tokens=3, disable_by_batch_size=4),
    Mtp(num_speculative_tokens=6, disable_by_batch_size=2),
]
SHAPES = {
    "window": CacheShape(window=3, window_blocks=2),
    "only windows": CacheShape(has_full=False, window=6, window_blocks=1),
    "state": CacheShape(state_blocks=3),
}


def walk_at_random(seeds, speculation, shape=FULL_CACHE, prefix_len=16):
    """Long uniform walks, since full pools and reads that outlast their loan are rare in short ones."""
    checked = accepted = 0
    min_blocks = shape.max_blocks(prefix_len + 20, B, margin=1)
    for seed in seeds:
        print("seed", seed)
        rng = random.Random(seed)
        world = TwoNodes(
            blocks=rng.randint(min_blocks, 2 * min_blocks + 2),
            host_slots=rng.choice([0, 3, 30]),
            budget=rng.randint(1, 12),
            max_seqs=rng.randint(1, 5),
            caching=rng.random() < 0.8,
            depth=rng.randint(1, 2),
            speculation=speculation,
            shape=shape,
            margin=1,
        )
        if seed % 3 == 0:
            world.set_slo(rng)
        prefixes = [rng.choices(range(1, 9), k=prefix_len) for _ in range(5)]
        for _ in range(600):
            side, action = rng.randint(0, 1), rng.random()
            if action < 0.05:
                tokens = rng.choice(prefixes)[: rng.randint(0, prefix_len)] + rng.choices([1, 2], k=rng.randint(1, 8))
                how = rng.choice(["local", "prefill", "prefill", "prefill", "share", "held", "suspect"])
                whose = (rng.choice([0, 0, 0, 0, 1, 2]), rng.randint(0, 1)) if seed % 2 else ()
                world.submit(side, tokens, rng.randint(1, 12), how, rng.choice([None, None, None, 0]), *whose)
            elif action < 0.06:
                world.nodes[side].scheduler.role = rng.choice(list(Role))
            elif action < 0.1 and (live := list(world.nodes[side].lifecycle.sequences)):
                world.interrupt(abs(rng.choice(live[:4])), rng.choice(["cancel", "revoke", "give up"]))
            elif action < 0.2 and world.reads:
                world.finish_read()
            elif 0.2 <= action < 0.3:
                world.nodes[side].pause(rng.choice)
            else:
                world.work(side, rng.choices("ssffwweeu", k=4), swaps_work=rng.random() < 0.8)
            world.check_that_a_suspect_is_in_flight_alone()
        world.finish()
        for load in (node.scheduler.load() for node in world.nodes):
            checked, accepted = checked + load.draft_tokens, accepted + sum(load.accepted_drafts)
    assert checked > accepted > 100 if speculation else checked == 0


@pytest.mark.parametrize(("batch", "speculation"), list(enumerate([None] * 8 + SPECULATIONS)))
def test_any_order_of_events_ends_with_the_right_text_and_no_block_in_use(batch, speculation):
    walk_at_random(range(50 * batch, 50 * batch + 50), speculation)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(("batch", "speculation"), list(enumerate([None, None, SPECULATIONS[1], SPECULATIONS[3]])))
def test_the_same_holds_with_windows_and_states(kind, batch, speculation):
    walk_at_random(range(20 * batch, 20 * batch + 20), speculation, SHAPES[kind], prefix_len=36)


def test_a_sequence_with_a_state_and_a_lookahead_can_be_cancelled_with_two_steps_in_flight():
    for num_steps in range(2 * B):
        speculation = Mtp(num_speculative_tokens=1, disable_by_batch_size=1)
        node = Node(blocks=64, speculation=speculation, shape=SHAPES["state"], margin=1)
        for number in (1, 2):
            node.generate(number, [number, 3], 12)
        node.schedule()
        for _ in range(num_steps):
            node.schedule()
            node.finish_step()
        assert node.schedule()
        node.lifecycle.cancel(1)
        node.run()
        assert node.cache.num_in_use == 0


def lengths(steps):
    return [[len(item.tokens) for item in step] for step in steps]


def test_a_long_prompt_is_cut_into_chunks_behind_the_decodes():
    node = Node(depth=1)
    node.generate(1, [1, 2], 5)
    node.generate(2, [3] * 20, 1)
    assert lengths(node.run()) == [[2, 6], [1, 7], [1, 7], [1], [1]]


def test_a_decode_node_gives_prefill_a_smaller_share():
    node = Node(depth=1)
    node.scheduler.role = Role.DECODE
    node.generate(1, [1], 4)
    node.generate(2, [3] * 8, 1)
    assert lengths(node.run()) == [[1, 2]] * 4


def test_a_cached_prefix_is_not_computed_again_unless_caching_is_off():
    for caching, computed in ((True, 13 + 1), (False, 13 + 13)):
        node = Node(caching=caching)
        for number in (1, 2):
            node.generate(number, [5] * 13, 1)
            node.run()
        assert node.scheduler.prompt_tokens_computed == computed


def test_only_sequences_with_the_same_salt_share_blocks_and_each_is_told_its_hit():
    node = Node(blocks=32)
    for number, salt in enumerate([b"", b"a", b"b", b"a", b""]):
        node.generate(number, [5] * 13, 1, salt=salt)
        node.run()
    assert [event for event in node.lifecycle.events if isinstance(event, messages.Cached)] == [
        messages.Cached(3, 12),
        messages.Cached(4, 12),
    ]


def test_the_youngest_is_preempted_and_both_end_with_the_right_text():
    node, prompts = Node(blocks=6), {1: [1, 1, 1], 2: [2, 2, 2]}
    for number, prompt in prompts.items():
        node.generate(number, prompt, 20)
    steps = node.run()
    assert node.scheduler.preemptions == 1 and steps[-1][0].sequence == 2
    assert not any(isinstance(event, messages.Cached) for event in node.lifecycle.events)
    for number, tokens in prompts.items():
        for event in node.lifecycle.events:
            if isinstance(event, messages.Sampled) and event.id == number:
                assert event.token == successor(tokens)
                tokens.append(event.token)
        assert len(tokens) == 23


def test_a_lender_refuses_rather_than_wait_for_blocks_that_its_borrows_hold():
    node = Node(blocks=6)
    node.generate(1, [1] * 16, 1, borrow_min_tokens=0)
    node.run()
    node.lifecycle.submit(messages.Submit(2, messages.Purpose.PREFILL, Prompt([2] * 12)))
    node.run()
    assert node.lifecycle.events[-1] == messages.Refused(2, "its blocks are held by its own borrowing")


def test_a_resumed_stream_goes_before_requests_that_have_not_begun():
    node = Node(max_seqs=1)
    node.generate(1, [1], 3)
    node.lifecycle.submit(messages.Submit(2, messages.Purpose.GENERATE, Prompt([2, 5]), prompt_len=1, max_len=4))
    assert node.run()[0][0].sequence == 2


def test_a_full_decode_batch_leaves_a_place_for_a_loan():
    node = Node(max_seqs=2, depth=1)
    for number in (1, 2):
        node.generate(number, [number], 9)
    node.lifecycle.submit(messages.Submit(3, messages.Purpose.PREFILL, Prompt([3] * 4)))
    assert [item.sequence for item in node.run()[0]] == [1, 3]


def test_cache_events_cover_both_tiers():
    node = Node(blocks=4, host_slots=3)
    node.generate(1, [1] * 13, 1)
    node.run()
    first = node.cache.take_changes()
    node.generate(2, [2] * 13, 1)
    node.run()
    assert len(first.cached) == 3 and not node.cache.take_changes().evicted
    node.generate(3, [3] * 13, 1)
    node.run()
    assert sorted(node.cache.take_changes().evicted) == sorted(first.cached)
