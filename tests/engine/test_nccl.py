"""As much of NCCL as one card can run: a group of one rank, whose calls are captured with the decoder."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pdserve.common.runtime.memfd import make_memfd
from pdserve.common.sampling import Sampling
from pdserve.engine.step import ScheduledSequence
from tests.support.backends import CUDA, open_backend

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1500)]


def test_nccl_calls_are_captured_in_graphs_and_change_no_logit(tiny_model, monkeypatch):
    import torch.distributed

    from pdserve.engine.backends.cuda import backend
    from pdserve.engine.backends.cuda.collectives import TorchCollectives

    plain = open_backend(tiny_model, CUDA)
    ranks = SimpleNamespace(rank=0, size=1, rendezvous_path=f"/proc/self/fd/{make_memfd('rendezvous')}")
    group, load, captured = TorchCollectives(ranks, "nccl"), backend.load_decoder, []
    all_reduce = group.all_reduce
    group.all_reduce = lambda x: (captured.append(torch.cuda.is_current_stream_capturing()), all_reduce(x))[1]

    def load_with_group(*arguments):
        decoder, weights = load(*arguments)
        return replace(decoder, collectives=group, split_head=True), weights

    monkeypatch.setattr(backend, "load_decoder", load_with_group)
    grouped = open_backend(tiny_model, CUDA)
    assert any(captured)
    for item in (
        ScheduledSequence(0, 0, list(range(40)), [0, 1, 2], Sampling()),
        ScheduledSequence(0, 40, [7], [0, 1, 2], Sampling()),
    ):
        assert np.array_equal(grouped.logits([item]), plain.logits([item]))
