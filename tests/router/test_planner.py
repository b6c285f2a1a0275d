"""The planner against made-up reports and a fake clock. tests/bench/test_simulator.py closes the loop."""

import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.common.registry.records import Assignment, Fingerprint, Member
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.misses import Cause, Miss, Slo
from pdserve.router.scaling.planner import Others, Planner

P, D, M = Role.PREFILL, Role.DECODE, Role.MIXED
PROMPTS, ANSWERS, IDLE = (25_000, 1000), (500, 4000), (0, 0)  # tokens a second on each node, in and out


def counts(prefill=0, decode=0, mixed=0):
    return {P: prefill, D: decode, M: mixed}


def view(name, role, prompt_tokens, output_tokens, backlog_tokens=0, startup_s=0):
    member = Member(name, "", "", None, 1, "sim", [], "", "", "", "", Fingerprint("w", "c", "f", 16), 9999, 24_000, 1)
    report = pb.Report(state="ready", step_floor_s=0.007, step_overhead_s=0.001, step_key_s=5e-8, max_num_seqs=256)
    report.startup_s = startup_s
    report.step_token_s = report.prompt_token_s = 25e-6
    report.prompt_tokens_computed = prompt_tokens
    report.prefill_s = prompt_tokens * 25e-6
    report.decode_tokens = output_tokens
    report.decode_keys = 1000 * output_tokens
    report.backlog_tokens = backlog_tokens
    return NodeView(member, Assignment(role), report, unreachable="")


def follow(start, loads, *, minimums=None, total=None, others=(), backlog_tokens=0, strict=False, cause=None):
    """A load for each second. Returns each decision's second and counts."""
    planner, present = Planner(Slo(1, 0.03), minimums or counts(), strict=strict), start
    decisions, totals = [], (0, 0)
    miss = cause and Miss(cause, since=0, symptom="", reason="it misses", remedy="")
    for now, load in enumerate(loads):
        totals = totals[0] + load[0], totals[1] + load[1]
        roles = [role for role, count in present.items() for _ in range(count)]
        nodes = [view(f"n{index}", role, *totals, backlog_tokens) for index, role in enumerate(roles)]
        theirs = [view(f"o{index}", role, *totals) for index, role in enumerate(others)]
        if decision := planner.decide(nodes, present, float(now), total, Others(theirs, Counter(others)), miss):
            assert decision.counts != present and all(map(math.isfinite, decision.figures.values()))
            present = decision.counts
            decisions.append((now, present))
    return decisions


def test_it_waits_ten_seconds_unless_requests_queue():
    assert follow(counts(mixed=8), [PROMPTS] * 60) == [(11, counts(6, 2))]
    assert follow(counts(mixed=8), [PROMPTS] * 60, backlog_tokens=20_000) == [(2, counts(6, 2))]


def test_a_short_burst_and_an_idle_cluster_move_nothing():
    assert follow(counts(6, 2), [PROMPTS] * 60 + [(500, 1000)] * 5 + [PROMPTS] * 60) == []
    assert follow(counts(6, 2), [PROMPTS] * 60 + [(500, 1000)] * 60)
    assert follow(counts(2, 3, 3), [IDLE] * 60) == []


def test_long_answers_end_in_all_mixed_unless_a_minimum_or_forced_loans_forbid_it():
    assert follow(counts(3, 1), [ANSWERS] * 30)[-1][1] == counts(mixed=4)
    assert follow(counts(3, 1), [ANSWERS] * 30, minimums=counts(1, 0, 1))[-1][1] == counts(1, 2, 1)
    assert follow(counts(3, 1), [ANSWERS] * 30, strict=True)[-1][1] == counts(1, 3)


def test_a_slow_path_is_tried_again_once_it_is_forgotten():
    planner, present, changes = Planner(Slo(1, 0.03), counts()), counts(2, 2), []
    for now in range(0, 20_000, 10):
        roles = [role for role, count in present.items() for _ in range(count)]
        nodes = [view(f"n{index}", role, 25_000 * now, 100 * now) for index, role in enumerate(roles)]
        moved = nodes[0].report.transfers["tcp"]
        moved.size_bytes, moved.duration_s = (20_000, 60) if now else (0, 0)
        if decision := planner.decide(nodes, present, now):
            present = decision.counts
            changes.append((now // 3600, present[P]))
    assert changes == [(0, 0), (1, 3)]


def test_a_minimum_is_restored_at_once_even_when_idle():
    assert follow(counts(mixed=3), [IDLE] * 5, minimums=counts(prefill=1)) == [(1, counts(1, 2))]


def test_another_pool_s_nodes_count_with_their_roles():
    assert follow(counts(prefill=2), [PROMPTS] * 30, others=[D, D]) == []
    assert follow(counts(mixed=2), [PROMPTS] * 30, others=[P] * 4) == [(11, counts(decode=2))]


def test_two_pools_do_not_both_answer_one_need():
    """Four nodes carry the load, and those that are asked for never start."""
    planners, present = [Planner(Slo(1, 0.03), counts()) for _ in range(2)], [counts(mixed=2), counts(mixed=2)]
    decisions = []
    for now in range(400):
        busy_s = min(now, 100)
        pools = [[view(f"{pool}{n}", M, 38_000 * busy_s, 500 * busy_s) for n in range(2)] for pool in "ab"]
        for own, other in ((0, 1), (1, 0)):
            others = Others(pools[other], Counter(present[other]))
            if decision := planners[own].decide(pools[own], present[own], now, range(1, 9), others):
                present[own] = decision.counts
                decisions.append(decision)
        if now == 100:
            assert sum(map(Counter, present), Counter()) == {P: 5, D: 1} and len(decisions) <= 2
            assert "a total of 6 in all pools would be 73% busy" in decisions[0].reason
    assert [sum(each.values()) for each in present] == [1, 1]


def test_a_decision_blames_the_minimums_only_where_they_decide():
    def reason(start, load, minimums, total=None):
        planner, roles = Planner(Slo(1, 0.03), minimums), list(Counter(start).elements())
        for now in range(200):
            nodes = [view(f"n{index}", role, now * load[0], now * load[1]) for index, role in enumerate(roles)]
            if decision := planner.decide(nodes, start, now, total):
                return decision.reason
        return "no decision"

    assert reason(counts(mixed=4), IDLE, counts(), range(1, 5)).endswith("a total of 1 would be 0% busy")
    assert reason(counts(mixed=4), ANSWERS, counts(prefill=1)).endswith("a role is below its minimum")
    assert reason(counts(3, 1), ANSWERS, counts(prefill=2)).endswith("allow no nearer split")


def test_the_total_moves_in_whole_pods_and_shrinks_only_after_two_quiet_minutes():
    decisions = follow(counts(mixed=4), [(39_000, 500)] * 13 + [IDLE] * 300, total=range(4, 17, 4))
    sizes = [(now, sum(each.values())) for now, each in decisions]
    assert sizes[0][1] == 8 and sizes[-1][1] == 4 and min(now for now, size in sizes if size == 4) > 130


def test_measured_misses_move_a_node_to_the_phase_that_is_short_though_the_load_s_model_would_not():
    def prefill_after(cause):
        decisions = follow(counts(3, 3), [(8000, 2000)] * 90, cause=cause)
        return decisions[-1][1][P] if decisions else 3

    assert prefill_after(Cause.DECODE_FULL) < prefill_after(None) == prefill_after(Cause.OTHER) == 3
    assert prefill_after(Cause.CHUNKS) > 3


def test_a_small_cluster_keeps_half_again_as_many_decode_nodes_as_the_answers_need():
    """The prompts are half of the work, and the answers need 3.2 of six nodes."""
    assert [each for _, each in follow(counts(mixed=6), [(22_000, 5300)] * 90)] == [counts(1, 5)]
    assert [each for _, each in follow(counts(2, 4), [(22_000, 5300)] * 90)] == [counts(1, 5)]


def test_no_node_starts_to_prefill_while_no_kv_pool_can_be_spared():
    def prefill_after(start, kv_share):
        planner = Planner(Slo(1, 0.03), counts())
        roles = list(Counter(start).elements())
        for now in range(30):
            nodes = [view(f"n{index}", role, now * PROMPTS[0], now * PROMPTS[1]) for index, role in enumerate(roles)]
            for node in nodes:
                node.report.kv_blocks_in_use = int(kv_share * node.member.kv_blocks)
            if decision := planner.decide(nodes, start, now):
                return decision.counts[P]
        return start[P]

    assert [prefill_after(counts(mixed=8), kv_share) for kv_share in (0.1, 0.75, 0.85)] == [6, 6, 0]
    assert prefill_after(counts(6, 2), kv_share=0.85) == 6


def test_a_lasting_miss_adds_a_node_unless_no_node_would_help():
    def first_growth(cause):
        decisions = follow(counts(mixed=1), [(5000, 500)] * 60, total=range(1, 5), cause=cause)
        return next(((now, sum(each.values())) for now, each in decisions), None)

    assert first_growth(Cause.CHUNKS) == (36, 2)
    assert first_growth(None) is first_growth(Cause.OTHER) is None


few = st.builds(counts, st.integers(0, 3), st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    few.filter(lambda each: sum(each.values())),
    few,
    st.lists(st.sampled_from([PROMPTS, ANSWERS, IDLE]), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([0, 50_000]),
)
def test_any_decision_keeps_the_total_and_the_minimums_that_fit(start, minimums, phases, strict, backlog_tokens):
    loads = [load for load in phases for _ in range(14)]
    for _, decided in follow(start, loads, minimums=minimums, strict=strict, backlog_tokens=backlog_tokens):
        assert sum(decided.values()) == sum(start.values()) and min(decided.values()) >= 0
        if sum(minimums.values()) <= sum(start.values()):
            assert all(decided[role] >= minimums[role] for role in Role)
        assert decided[D] + decided[M] or minimums[P] >= sum(start.values())
