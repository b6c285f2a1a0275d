from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.common.counts import parse_counts
from pdserve.common.errors import UserError
from pdserve.common.registry.records import Assignment, Fingerprint, Member, Wanted
from pdserve.common.settings import Role
from pdserve.common.wire import node_pb2 as pb
from pdserve.router.nodes.view import NodeView
from pdserve.router.scaling.desired_state import with_role
from pdserve.router.scaling.roles import choose_changes, most_expendable_first, share_out

P, D, M = Role.PREFILL, Role.DECODE, Role.MIXED
counts = st.fixed_dictionaries({role: st.integers(0, 9) for role in Role}).filter(lambda wanted: any(wanted.values()))


def node(name, role, running=0, **assignment):
    member = Member(name, "a", "h", None, 1, "cuda", [], "m", "m", "", "t", Fingerprint("w", "c", "f", 16), 99, 9, 1)
    return NodeView(member, Assignment(role, **assignment), pb.Report(running=running))


def test_counts_are_read_however_they_are_spaced():
    assert parse_counts(["Prefill=4,", "decode=08 mixed=0"]) == {P: 4, D: 8, M: 0}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prefil=4", "did you mean prefill"),
        ("gpu=4", "the roles are"),
        ("decode=-1", "not '-1'"),
        ("decode=1.5", "whole number"),
        ("decode=", "whole number"),
        ("decode 8", "not ROLE=COUNT"),
        ("decode=1 decode=2", "twice"),
    ],
)
def test_a_mistake_in_the_counts_is_named(words, message):
    with pytest.raises(UserError, match=message):
        parse_counts(words.split())


def test_too_few_nodes_are_shared_in_proportion_and_spare_ones_are_mixed():
    wanted = {P: 4, D: 8, M: 0}
    assert [share_out(wanted, nodes) for nodes in (1, 2, 6, 14)] == [
        {P: 0, D: 1, M: 0},
        {P: 1, D: 1, M: 0},
        {P: 2, D: 4, M: 0},
        {P: 4, D: 8, M: 2},
    ]


@given(counts, st.integers(0, 30))
def test_one_more_node_never_lowers_a_count(wanted, nodes):
    assert Counter(share_out(wanted, nodes)) < Counter(share_out(wanted, nodes + 1))


@given(counts, st.lists(st.tuples(st.sampled_from(Role), st.integers(0, 5)), max_size=20))
def test_the_counts_are_reached_with_the_fewest_changes(wanted, described):
    nodes = [node(str(index), *each) for index, each in enumerate(described)]
    changes, target = choose_changes(nodes, wanted, {}), Counter(share_out(wanted, len(nodes)))
    assert Counter(changes.get(each, each.assignment.role) for each in nodes) == target
    assert len(changes) == (Counter(each.assignment.role for each in nodes) - target).total()


def test_the_idlest_node_changes_unless_an_operator_chose():
    busy, idle, wanted = node("busy", D, 9), node("idle", D), {P: 1, D: 1, M: 0}
    assert choose_changes([idle, busy], wanted, {}) == {idle: P}
    assert choose_changes([idle, busy], wanted, {"busy": P}) == {busy: P}
    assert choose_changes([idle, busy], {P: 5, D: 7, M: 0}, {"busy": P, "idle": P}) == {busy: P, idle: P}


def test_a_role_given_by_hand_changes_the_total_only_for_a_spare_node():
    just_planned = Wanted({P: 0, D: 0, M: 2})
    assert with_role(just_planned, node("a", D), P, {"a", "b"}).counts == {P: 1, D: 0, M: 1}
    with_a_spare = Wanted({P: 1, D: 2, M: 0})
    assert with_role(with_a_spare, node("a", M), P, set("abcd")).counts == {P: 2, D: 2, M: 0}


def test_the_node_to_remove_is_one_that_has_begun_to_leave_or_else_has_least_to_move():
    prefill, busy, idle, wanted = node("p", P), node("b", D, 9), node("i", D, 1), {P: 1, D: 1, M: 0}
    assert most_expendable_first([prefill, busy, idle], wanted)[0] is idle
    retiring = node("r", D, 20, drained=True, retiring=True)
    assert most_expendable_first([prefill, busy, idle, retiring], wanted)[0] is retiring
