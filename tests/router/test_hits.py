"""Placement for models with windows or states, whose nodes can go on only from their resume points."""

import random

import pytest

from pdserve.common.cache_shape import FULL_CACHE, CacheShape, resume_hash
from pdserve.common.prompt import Prompt, short_hash
from pdserve.common.registry.records import Assignment, Fingerprint, Member
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes import hits
from pdserve.router.nodes.hits import CachedPrefix
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.placement import Job, Placement, Placer
from pdserve.router.nodes.view import NodeView
from tests.router.rig import request, running_rig, settle
from tests.support import fake_device

STATES = CacheShape(state_blocks=100)
WINDOWS = CacheShape(window=128, window_blocks=1)
ONLY_WINDOWS = CacheShape(has_full=False, window=128, window_blocks=1)
PROMPT = list(range(4001))
JOB = Job(Prompt(PROMPT), 5000)
HASHES = [short_hash(block) for block in Prompt(PROMPT).block_hashes(16)]


def node(role, shape, *, full=0, pages_at=(), block_size=16, **load):
    """It has full attention's KV up to `full`, and a state or a window's page at each of `pages_at`."""
    fingerprint = Fingerprint("w", "c", "bfloat16", block_size)
    member = Member(
        "n", "a", "h", None, 1, "cuda", [], "m", "m", "", "t", fingerprint, 8192, 10_000, 1, cache_shape=shape
    )
    view = NodeView(member, Assignment(Role(role)))
    cached = HASHES[: full // 16 * shape.has_full] + [resume_hash(HASHES[end // 16 - 1]) for end in pages_at]
    pace = {"step_floor_s": 0.007, "step_token_s": 25e-6, "prompt_token_s": 25e-6}
    view.take_report(pb.Report(state="ready", cached=cached, **pace, **load), 0)
    return view


def holder_at(position, role, shape, **load):
    first = max(16, position - shape.window + 16) if shape.window else position
    return node(role, shape, full=position, pages_at=range(first, position + 1, 16), **load)


def place(*nodes, job=JOB, seed=0):
    return Placer(16, random.Random(seed)).place(job, NodeIndex(nodes), 0)


def hit_of(view, tokens):
    (group,) = NodeIndex([view]).groups(view.state, "", None)
    return CachedPrefix(Prompt(tokens), group, random.Random(0)).hits([view]).get(view, 0)


@pytest.mark.parametrize(
    "shape",
    [
        FULL_CACHE,
        CacheShape(state_blocks=2),
        CacheShape(window=9, window_blocks=2),
        CacheShape(window=10, window_blocks=1),
        CacheShape(has_full=False, window=12, window_blocks=1),
    ],
    ids=str,
)
def test_a_router_foresees_an_engine_s_hit_from_its_cache_events(shape):
    rng = random.Random(0)
    engine = fake_device.Node(blocks=90, budget=16, shape=shape, margin=2)
    view = node("mixed", shape, block_size=fake_device.B)
    earlier = [[]]
    foreseen = []
    for number in range(1, 200):
        base = rng.choice(earlier[-6:])
        tokens = base[: rng.choice([rng.randint(0, len(base)), 60])] + rng.choices(range(23), k=rng.randint(1, 20))
        foreseen.append(hit_of(view, tokens))
        assert foreseen[-1] == engine.lifecycle.cache.open(Prompt(tokens)).count_cached(len(tokens) - 1)
        engine.generate(number, tokens, rng.randint(1, 8))
        sequence = engine.lifecycle.sequences[number]
        engine.run()
        earlier.append(sequence.tokens)
        if changes := engine.cache.take_changes():
            view.take_report(pb.Report(state="ready", number=number, cached=changes.cached, evicted=changes.evicted), 0)
    assert len(set(foreseen)) > 8


def test_the_holder_is_the_node_with_the_last_usable_state_and_not_with_the_longest_prefix():
    longest = node("decode", STATES, full=4000, pages_at=[512], running=90)
    lost_its_blocks = node("decode", STATES, full=1024, pages_at=[3840], running=90)
    best = node("decode", STATES, full=3200, pages_at=[512, 3008], running=90)
    prefill, idle = node("prefill", STATES), node("decode", STATES)
    placement = place(longest, lost_its_blocks, best, prefill, idle)
    assert placement == Placement(idle, prefill, best, 16, shared_tokens=4000)


def test_only_a_model_with_states_is_told_where_its_prompt_parts_from_another():
    for shape, shared_tokens in ((STATES, 2048), (WINDOWS, 0), (FULL_CACHE, 0)):
        placement = place(node("prefill", shape), node("decode", shape, full=2048))
        assert placement.shared_tokens == shared_tokens


async def test_the_node_is_sent_the_shared_tokens():
    async with running_rig() as rig:
        connection = (await rig.add()).connection
        rig.dispatcher.start_at(request(), Placement(rig.fleet.views[0], shared_tokens=2))
        await settle()
        assert connection.last_start.shared_tokens == 2


@pytest.mark.parametrize("shape", [STATES, WINDOWS, ONLY_WINDOWS], ids=str)
@pytest.mark.parametrize("position", [3200, 3936, 4000])
def test_among_many_nodes_the_one_with_the_last_resume_point_is_found(shape, position):
    """All have the full attention's KV up to there, so that the longest prefix gives no clue."""
    others = [node("decode", shape, full=position, pages_at=[16, 32]) for _ in range(300)]
    others.append(node("decode", shape, pages_at=[4000]))
    holder = holder_at(position, "decode", shape)
    for seed in range(5):
        placement = place(*others, holder, seed=seed)
        assert holder in (placement.decoder, placement.holder)


def test_the_search_of_many_nodes_is_bounded():
    class Counted(set):
        lookups = 0

        def __contains__(self, block_hash):
            Counted.lookups += 1
            return super().__contains__(block_hash)

    nodes = [node("mixed", STATES, full=4000) for _ in range(1000)]
    for view in nodes:
        view.cached = Counted(view.cached)
    assert place(*nodes).holder is None
    assert Counted.lookups < len(nodes) * len(HASHES) / 10


def test_a_prompt_too_long_to_hash_still_finds_its_state(monkeypatch):
    monkeypatch.setattr(hits, "_MAX_HASHED_TOKENS", 1024)
    holder = holder_at(3968, "decode", STATES, running=90)
    assert place(holder, node("decode", STATES)).holder is holder


def test_a_prefill_node_is_not_asked_for_the_tokens_after_the_last_checkpoint():
    assert place(node("prefill", STATES), holder_at(3968, "decode", STATES)).prefiller is None
    assert place(node("prefill", STATES), holder_at(3952, "decode", STATES)).prefiller


@pytest.mark.parametrize(("shape", "needed"), [(STATES, 351), (WINDOWS, 264), (ONLY_WINDOWS, 13)], ids=str)
def test_a_pool_is_full_only_if_it_lacks_the_blocks_that_the_sequence_would_hold(shape, needed):
    crowded = node("mixed", shape, running=40)
    assert place(crowded, fits := node("mixed", shape, kv_blocks_in_use=10_000 - needed)).decoder is fits
    assert place(crowded, node("mixed", shape, kv_blocks_in_use=10_001 - needed)).decoder is crowded


def test_a_fetch_costs_what_its_loan_carries():
    full, states, windows = (node("decode", shape) for shape in (FULL_CACHE, STATES, ONLY_WINDOWS))
    assert states.fetch_s(16) == pytest.approx(full.fetch_s(16 + 1600))
    assert windows.fetch_s(4000) == pytest.approx(full.fetch_s(128 + 16))
    assert states.fetch_s(0) == 0


@pytest.mark.parametrize("shape", [STATES, WINDOWS, ONLY_WINDOWS], ids=str)
def test_a_migration_borrows_from_the_old_node_whatever_it_has_announced(shape):
    source, target = node("prefill", shape), node("decode", shape)
    placement = Placer(16, random.Random(0)).place_move(JOB, source, NodeIndex([source, target]), 0)
    assert placement == Placement(target, holder=source)
