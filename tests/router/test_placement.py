import random
from collections import Counter

import pytest

from pdserve.common.media import MediaSpan
from pdserve.common.prompt import Prompt, short_hash
from pdserve.common.registry.records import Assignment, Fingerprint, Member
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes.index import NodeIndex
from pdserve.router.nodes.placement import Job, Placement, Placer
from pdserve.router.nodes.view import NodeView

PROMPT = list(range(4001))
JOB = Job(Prompt(PROMPT), 5000)
PACE = {"step_token_s": 25e-6, "prompt_token_s": 25e-6}
USUAL = Fingerprint("w", "c", "bfloat16", 16)


def node(role, *, cached=0, fingerprint=USUAL, drained=False, max_model_len=8192, **load):
    member = Member("n", "a", "h", None, 1, "cuda", [], "m", "m", "", "t", fingerprint, max_model_len, 10_000, 1)
    view = NodeView(member, Assignment(Role(role), drained))
    hashes = [short_hash(block) for block in Prompt(PROMPT[:cached]).block_hashes(16)]
    view.take_report(pb.Report(**{"state": "ready", **load}, step_floor_s=0.007, **PACE, cached=hashes), 0)
    return view


def place(*nodes, job=JOB, min_tokens=16, now=0.0):
    return Placer(min_tokens, random.Random(0)).place(job, NodeIndex(nodes), now)


def test_a_prompt_goes_through_the_least_loaded_of_each_role():
    busy_prefill, prefill = node("prefill", backlog_tokens=3000), node("prefill")
    busy_decode, decode = node("decode", running=5), node("decode", running=4)
    assert place(busy_prefill, prefill, busy_decode, decode) == Placement(decode, prefill, None, 16)


def test_a_burst_is_spread_before_any_report_shows_it_and_is_not_counted_twice_after():
    nodes = [node("mixed") for _ in range(4)]
    assert set(Counter(place(*nodes).decoder for _ in range(20)).values()) == {5}
    nodes[0].take_report(pb.Report(state="ready", number=1, running=5), 1.0)
    assert nodes[0].sequences == 5


def test_a_cache_hit_outweighs_a_short_queue_but_not_a_long_one():
    cold, decode = node("prefill"), node("decode")
    assert place(cold, warm := node("prefill", cached=4000, backlog_tokens=200), decode, min_tokens=0).prefiller is warm
    placement = place(cold, warm := node("prefill", cached=4000, backlog_tokens=9000), decode, min_tokens=0)
    assert (placement.prefiller, placement.holder) == (cold, warm)


def test_a_conversation_stays_with_its_kv_or_fetches_it():
    prefill, idle = node("prefill"), node("decode")
    assert place(prefill, idle, holder := node("decode", cached=4000, running=1)) == Placement(holder)
    assert place(prefill, idle, holder := node("decode", cached=4000, running=30)) == Placement(idle, holder=holder)


def test_even_a_few_uncached_tokens_of_an_image_go_to_the_prefill_node():
    prefill, decode = node("prefill"), node("decode")
    for start, expected in ((60, Placement(decode)), (64, Placement(decode, prefill, holder=decode))):
        prompt = Prompt(PROMPT[:75], media=(MediaSpan(bytes(32), start=start, rows=2, columns=2),))
        hashes = [short_hash(block) for block in prompt.block_hashes(16)]
        decode.take_report(pb.Report(state="ready", **PACE, cached=hashes), 0)
        assert place(prefill, decode, job=Job(prompt, 99)) == expected


def test_short_prompts_mixed_nodes_and_overflow_prefill_in_place_unless_forced():
    cases = [(0, "decode", Job(Prompt(PROMPT[:16]), 99)), (0, "mixed", JOB), (50_000, "decode", JOB)]
    for backlog, role, job in cases:
        assert place(node("prefill", backlog_tokens=backlog), node(role), job=job).prefiller is None
        assert place(node("prefill", backlog_tokens=backlog), node(role), job=job, min_tokens=0).prefiller


def test_either_role_serves_alone_and_unfit_nodes_never_do():
    unfit = [node("decode", drained=True), node("decode", state="stalled"), node("decode", max_model_len=4999)]
    assert place(*unfit) is None
    for role in ("prefill", "decode"):
        assert place(*unfit, only := node(role)) == Placement(only)


def test_a_full_pool_is_avoided():
    assert place(node("mixed", kv_blocks_in_use=9990), roomy := node("mixed", running=40)).decoder is roomy


def test_a_different_kv_dtype_never_lends_and_different_weights_never_continue():
    other_dtype = Fingerprint("w", "c", "float16", 16)
    assert other_dtype.differences(USUAL) == ["kv_dtype float16 against bfloat16"]
    assert place(node("prefill", fingerprint=other_dtype, cached=4000), decode := node("decode")) == Placement(decode)

    begun, tuned = Job(Prompt(PROMPT), 5000, USUAL), node("decode", fingerprint=Fingerprint("x", "c", "bfloat16", 16))
    assert place(tuned, job=begun) is None
    assert place(tuned, same := node("prefill", fingerprint=other_dtype), job=begun) == Placement(same)


def test_a_suspect_is_kept_off_lenders():
    decode = node("decode")
    assert place(node("prefill", cached=4000), decode, job=Job(Prompt(PROMPT), 5000, suspect=True)) == Placement(decode)


def test_a_stream_moves_to_a_prefill_node_only_if_its_own_is_leaving():
    placer, prefill, source = Placer(16, random.Random(0)), node("prefill"), node("prefill")
    leaving = node("decode", drained=True)
    assert placer.place_move(JOB, source, NodeIndex([source, prefill]), 0) is None
    assert placer.place_move(JOB, leaving, NodeIndex([leaving, prefill]), 0) == Placement(prefill, holder=leaving)


def test_a_new_call_s_snapshot_replaces_the_cache():
    view = node("mixed", cached=64)
    view.take_report(pb.Report(state="ready", number=1, evicted=list(view.cached)[:1], cached=[7]), 0)
    assert len(view.cached) == 4
    view.take_report(pb.Report(state="ready", number=0, cached=[9]), 0)
    assert view.cached == {9}


def test_with_a_itl_target_a_prompt_goes_where_it_is_done_first():
    def prefiller(backlog_tokens):
        nodes = NodeIndex([node("prefill", backlog_tokens=backlog_tokens), node("decode", backlog_tokens=1000)])
        placement = Placer(16, random.Random(0), 0.03).place(JOB, nodes, 0)
        assert placement.itl_target_s == 0.03
        return placement.prefiller

    assert prefiller(1500) and not prefiller(3000)


def test_among_many_nodes_the_one_holder_and_the_one_prefill_node_are_found():
    holder, prefill = node("decode", cached=4000), node("prefill")
    roster = NodeIndex([*(node("decode", cached=512) for _ in range(500)), holder, prefill])
    for seed in range(10):
        placer = Placer(16, random.Random(seed))
        placement = placer.place(JOB, roster, 0)
        assert holder in (placement.decoder, placement.holder)
        assert placer.place(Job(Prompt([7] * 999), 1000), roster, 0).prefiller is prefill
        prefill.take_report(prefill.report, 1)


def test_among_many_nodes_the_one_with_room_for_a_long_sequence_is_found():
    roomy = node("mixed")
    assert place(*(node("mixed", max_model_len=4096) for _ in range(500)), roomy).decoder is roomy


def test_a_salt_hides_other_requests_prefixes_and_a_scored_prompt_stays_local():
    nodes = node("prefill"), node("decode"), node("decode", cached=4000, running=30)
    assert place(*nodes).holder and not place(*nodes, job=Job(Prompt(PROMPT, b"s"), 5000)).holder
    assert place(*nodes, job=Job(Prompt(PROMPT), 5000, local=True)) == Placement(nodes[1])


def place_with_slo(*nodes, job=JOB):
    return Placer(16, random.Random(0), itl_target_s=0.03, ttft_target_s=1).place(job, NodeIndex(nodes), 0)


def test_a_prompt_spends_its_slack_in_a_prefill_node_s_queue_before_it_touches_a_decode_node():
    assert place_with_slo(node("prefill", backlog_tokens=16_000), node("decode")).prefiller
    assert not place_with_slo(node("prefill", backlog_tokens=30_000), node("decode")).prefiller
    waited = Job(Prompt(PROMPT), 5000, waited_s=0.5)
    assert not place_with_slo(node("prefill", backlog_tokens=16_000), node("decode"), job=waited).prefiller


def test_it_does_not_spend_slack_while_its_blocks_would_clog_the_decode_node():
    assert not place_with_slo(node("prefill", backlog_tokens=16_000), node("decode", kv_blocks_in_use=8000)).prefiller
    nodes = NodeIndex([node("prefill", backlog_tokens=80_000), node("decode")])
    assert not Placer(16, random.Random(0), itl_target_s=0.03, ttft_target_s=60).place(JOB, nodes, 0).prefiller


def test_it_leaves_a_prefill_node_to_its_late_prompts_while_a_decode_node_has_time():
    assert not place_with_slo(node("prefill", backlog_tokens=90_000, late_tokens=90_000), node("decode")).prefiller


def test_a_node_that_is_in_time_is_preferred_to_an_emptier_one_that_is_not():
    crowded = node("mixed", running=200)
    assert place_with_slo(node("mixed", backlog_tokens=40_000), crowded).decoder is crowded


def test_late_prompts_do_not_count_against_one_in_time_but_spread_themselves_evenly():
    clogged = node("mixed", backlog_tokens=900_000, late_tokens=900_000)
    assert place_with_slo(clogged, node("mixed", backlog_tokens=9000)).decoder is clogged
    overdue = Job(Prompt(PROMPT), 5000, waited_s=3)
    assert place_with_slo(clogged, other := node("mixed", backlog_tokens=9000), job=overdue).decoder is other


def test_only_a_stream_without_tokens_has_a_deadline():
    assert place_with_slo(node("mixed"), job=Job(Prompt(PROMPT), 5000, waited_s=0.25)).due_in_s == pytest.approx(0.72)
    assert place_with_slo(node("mixed"), job=Job(Prompt(PROMPT), 5000, USUAL, waited_s=9)).due_in_s is None
