"""Reads of a range of heads, between pools whose blocks differ in size."""

import numpy as np
import pytest

from kvtransfer import TransferError
from kvtransfer.transports import tcp
from tests.kvtransfer.rig import KEY, block_of, contents

HEAD_BYTES = 16384 + 48
SOURCE, TARGET = [3, 4, 5, 31, 0, 3], [10, 11, 12, 0, 31, 20]
WAYS = [
    ("ipc", "shm", "host", "host"),
    ("ucx", "ucx", "host", "host"),
    ("tcp", "tcp", "host", "host"),
    ("tcp", "tcp", "plain", "plain"),
    pytest.param("ipc", "cuda_ipc", "cuda", "cuda", marks=pytest.mark.gpu),
    pytest.param("ucx", "ucx", "cuda", "cuda", marks=pytest.mark.gpu),
    pytest.param("tcp", "tcp", "cuda", "cuda", marks=pytest.mark.gpu),
    pytest.param("tcp", "tcp", "host", "cuda", marks=pytest.mark.gpu),
]


@pytest.fixture
def with_heads(new_agent):
    def make(heads, protocol="ipc", **options):
        return new_agent([protocol], heads=heads, block_bytes=heads * HEAD_BYTES, **options)

    return make


def heads_of(data):
    return np.frombuffer(data, np.uint8).reshape(-1, HEAD_BYTES)


@pytest.mark.parametrize(("protocol", "path", "lender_kind", "borrower_kind"), WAYS)
def test_heads_of_larger_and_smaller_blocks_land_in_their_places(
    with_heads, monkeypatch, protocol, path, lender_kind, borrower_kind
):
    monkeypatch.setattr(tcp, "_SLICE_BYTES", 5 * HEAD_BYTES)
    large, small = (with_heads(heads, protocol, lends=True, kind=lender_kind)[0] for heads in (8, 1))
    agent, pool = with_heads(4, protocol, kind=borrower_kind)
    reads = [
        agent.read(large.card, KEY, SOURCE, TARGET, range(5, 7), range(2, 4)),
        agent.read(small.card, KEY, SOURCE, TARGET, target_heads=range(1, 2)),
    ]
    moved = [(read.result(30).path, read.result().size_bytes) for read in reads]
    assert moved == [(path, 12 * HEAD_BYTES), (path, 6 * HEAD_BYTES)]

    expected = np.zeros((32, 4, HEAD_BYTES), np.uint8)
    for source, target in zip(SOURCE, TARGET, strict=True):
        expected[target, 2:] = heads_of(contents(source, 8 * HEAD_BYTES))[5:7]
        expected[target, 1] = heads_of(contents(source, HEAD_BYTES))
    assert np.array_equal([heads_of(block_of(pool, block)) for block in range(32)], expected)


def test_lenders_that_fill_one_block_at_once_keep_each_others_heads(with_heads):
    lenders = [with_heads(1, "tcp", lends=True)[0] for _ in range(8)]
    agent, pool = with_heads(8, "tcp", kind="plain")
    reads = [
        agent.read(lender.card, KEY, [head], [block], target_heads=range(head, head + 1))
        for block in range(32)
        for head, lender in enumerate(lenders)
    ]
    assert all(read.result(30) for read in reads)
    assert {block_of(pool, block) for block in range(32)} == {b"".join(contents(head, HEAD_BYTES) for head in range(8))}


def test_over_tcp_a_loan_guards_heads_too(with_heads):
    lender, _ = with_heads(4, "tcp", lends=True)
    agent, pool = with_heads(2, "tcp")
    lender.grant(b"small", [1])
    with pytest.raises(TransferError, match="block 2 is not part of the loan"):
        agent.read(lender.card, b"small", [1, 2], [0, 1], range(2)).result(10)
    assert not pool.array[:2].any()


@pytest.mark.parametrize(
    ("source_heads", "target_heads", "named"),
    [
        (None, None, "4 source heads do not pair with 2"),
        (range(3, 5), None, r"source_heads .* within 0\.\.3"),
        (range(-1, 1), None, "source_heads"),
        (range(0, 4, 2), None, "source_heads"),
        ([0, 1], None, "source_heads"),
        (range(2), range(1, 3), r"target_heads .* within 0\.\.1"),
        (range(0), range(0), "source_heads"),
    ],
)
def test_bad_heads_fail_only_their_own_read(with_heads, source_heads, target_heads, named):
    lender, _ = with_heads(4, lends=True)
    agent, pool = with_heads(2)
    with pytest.raises(TransferError, match=named):
        agent.read(lender.card, KEY, [0], [0], source_heads, target_heads).result(10)
    assert not pool.array[:32].any()
    assert agent.read(lender.card, KEY, [0], [0], range(2)).result(10).path == "shm"


@pytest.mark.parametrize("heads", [0, 3, 512])
def test_heads_must_divide_the_block(new_agent, heads):
    with pytest.raises(ValueError, match=f"4096 bytes do not divide into {heads} heads"):
        new_agent(heads=heads)
