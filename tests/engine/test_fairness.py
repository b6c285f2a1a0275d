"""How a busy node is shared among tenants, counted in steps."""

from collections import Counter

import pytest

from pdserve.common.prompt import Prompt
from pdserve.engine import messages
from pdserve.engine.scheduler.sequence import State
from tests.support.fake_device import Node, expected_answer

FLOOD, OTHER = 1, 2


def advance(node, steps):
    """Keeps as many steps in flight as the engine would. Returns the steps that it launched."""
    launched = []
    for _ in range(steps):
        while step := node.schedule():
            launched.append(step)
        if node.scheduler.in_flight:
            node.finish_step()
    return launched


def sampled(node, number):
    return [
        event.token for event in node.lifecycle.events if isinstance(event, messages.Sampled) and event.id == number
    ]


def lend(node, number, tokens, **fields):
    node.lifecycle.submit(messages.Submit(number, messages.Purpose.PREFILL, Prompt(tokens), **fields))


@pytest.mark.parametrize("sizes", [{"max_seqs": 8, "blocks": 400}, {"max_seqs": 64, "blocks": 60}])
def test_a_tenant_gets_its_first_token_within_steps_when_another_fills_the_batch_or_the_pool(sizes):
    node = Node(budget=64, **sizes)
    for number in range(100):
        node.generate(number, [1 + number % 20] * 9, 40, tenant=FLOOD)
    advance(node, 6)
    node.generate(100, [22] * 30, 4, tenant=OTHER)
    advance(node, 4)
    assert sampled(node, 100)

    node.run()
    for number in range(100):  # A preempted sequence loses no token.
        prompt = [1 + number % 20] * 9
        assert (prompt + sampled(node, number))[: len(whole := expected_answer(prompt, 49))] == whole
        assert len(sampled(node, number)) == 40
    assert node.cache.num_in_use == 0


def test_tenants_that_all_want_the_whole_batch_get_equal_parts_and_then_keep_them():
    node = Node(budget=64, max_seqs=12, blocks=4000)
    for tenant in range(3):
        for number in range(100 * tenant, 100 * tenant + 30):
            node.generate(number, [1], 80, tenant=tenant)
        advance(node, 4)
    preemptions = node.scheduler.preemptions
    last_step = advance(node, 40)[-1]
    counts = Counter(item.sequence // 100 for item in last_step)
    assert len(counts) == 3 and max(counts.values()) - min(counts.values()) <= 2
    assert node.scheduler.preemptions <= preemptions + 2


def test_a_tenant_keeps_its_only_sequence():
    node = Node(max_seqs=1, blocks=100)
    node.generate(1, [1], 20, tenant=FLOOD)
    advance(node, 2)
    node.generate(2, [2], 1, tenant=OTHER)
    node.run()
    assert node.scheduler.preemptions == 0 and sampled(node, 2)


def test_tenants_take_turns_at_prefill():
    node = Node(blocks=400, budget=8, depth=1)
    for number in range(4):
        lend(node, number, [1 + number] * 40, tenant=FLOOD)
    advance(node, 1)
    lend(node, 9, [9] * 24, tenant=OTHER)
    assert [step[0].sequence for step in advance(node, 6)] == [9, 0, 9, 0, 9, 0]


def test_a_loan_that_nobody_reads_yet_gives_its_blocks_to_another_tenant():
    node = Node(blocks=40, budget=8, depth=1)
    for number in range(6):
        lend(node, number, [1 + number] * 40, tenant=FLOOD)
    advance(node, 1)
    lend(node, 9, [9] * 8, tenant=OTHER)
    advance(node, 1)
    assert node.lifecycle.sequences[9].state is State.LENT
    assert node.lifecycle.sequences[3].state is State.WAITING


def test_a_sequence_that_waits_for_its_loan_is_evicted_for_another_tenant():
    node = Node(max_seqs=4, blocks=100)
    for number in range(6):
        node.generate(number, [1] * 9, 5, tenant=FLOOD, borrow_min_tokens=0)
    advance(node, 1)
    node.generate(9, [9], 1, tenant=OTHER)
    advance(node, 1)
    assert sampled(node, 9)
    assert [event.id for event in node.lifecycle.events if isinstance(event, messages.Evicted)] == [3]


def test_when_the_pool_runs_out_the_tenant_with_the_most_gives_way():
    node = Node(max_seqs=8, blocks=16, budget=64, depth=1)
    for number in range(3):
        node.generate(number, [1 + number], 18, tenant=FLOOD)
    advance(node, 1)
    node.generate(9, [9], 18, tenant=OTHER)
    steps = advance(node, 18)
    assert node.scheduler.preemptions and all(9 in [item.sequence for item in step] for step in steps)


def test_priority_orders_a_tenants_own_sequences_and_not_those_of_others():
    node = Node(max_seqs=1, depth=1)
    node.generate(1, [1], 1, tenant=OTHER, priority=100)
    for number, priority in ((2, 5), (3, -5), (4, 0)):
        node.generate(number, [number], 1, tenant=FLOOD, priority=priority)
    assert [step[0].sequence for step in node.run()] == [1, 3, 4, 2]


def test_priority_orders_the_prompts_that_have_their_blocks():
    node = Node(blocks=100, depth=1)
    lend(node, 1, [1] * 24)
    advance(node, 1)
    lend(node, 2, [2] * 8, priority=-1)
    assert [step[0].sequence for step in node.run()] == [2, 1, 1]


def test_the_itl_target_is_the_tightest_of_the_live_sequences():
    node = Node()
    for number, target_s in enumerate([0.05, 0.02, 0.0]):
        node.generate(number, [1], 5, itl_target_s=target_s)
    targets_s = [node.lifecycle.itl_target_s]
    for number in (1, 0):
        node.lifecycle.cancel(number)
        targets_s.append(node.lifecycle.itl_target_s)
    assert targets_s == [0.02, 0.05, 0.0]


def test_a_prefix_that_a_tenants_sequences_share_counts_once():
    node = Node(blocks=400, max_seqs=100, budget=400, depth=1)
    node.generate(0, [1] * 81, 1, tenant=OTHER)
    node.run()
    for number in range(1, 21):
        node.generate(number, [1] * 80 + [number], 8, tenant=OTHER)
    advance(node, 1)
    for number in range(100, 140):
        node.generate(number, [number] * 80, 4, tenant=FLOOD)
    assert all(sum(item.sequence <= 20 for item in step) == 20 for step in advance(node, 7))


def test_a_small_prompt_passes_another_tenants_large_one_which_still_gets_its_turn():
    node = Node(blocks=200, max_seqs=100, budget=1000, depth=1)
    node.generate(1, [1] * 240, 20, tenant=1)
    advance(node, 1)
    node.generate(2, [2] * 600, 1, tenant=2)
    for number in range(3, 60):  # Together they would leave the large one no room.
        node.generate(number, [number] * 30, 30, tenant=3)
        advance(node, 1)
        assert sampled(node, 3)
    assert sampled(node, 2)


def test_a_loan_that_has_only_announced_a_cached_prefix_is_refused_for_another_tenant():
    node = Node(blocks=40, budget=8, depth=1)
    node.generate(0, [1] * 9, 1, tenant=FLOOD)
    node.run()
    for number in range(1, 7):
        lend(node, number, [1] * 8 + [1 + number] * 36, tenant=FLOOD)
    advance(node, 1)
    lend(node, 9, [9] * 16, tenant=OTHER)
    advance(node, 3)
    assert node.lifecycle.sequences[9].state is State.LENT
    assert messages.Refused(4, "another key needs its blocks") in node.lifecycle.events


def test_sequences_that_only_score_their_prompts_give_way_too():
    node = Node(max_seqs=4, blocks=400, budget=8)
    for number in range(6):
        node.generate(number, [1 + number] * 200, 0, tenant=FLOOD, held=True, prompt_logprobs=0)
    advance(node, 1)
    node.generate(9, [9], 1, tenant=OTHER)
    advance(node, 4)
    assert sampled(node, 9)


def test_a_short_prompts_step_is_not_filled_up_with_another_tenants_long_one():
    node = Node(blocks=400, budget=8, depth=1)
    lend(node, 1, [1] * 40, tenant=FLOOD)
    advance(node, 1)
    lend(node, 9, [9] * 2, tenant=OTHER)
    assert [[item.sequence for item in step] for step in advance(node, 2)] == [[9], [1]]
