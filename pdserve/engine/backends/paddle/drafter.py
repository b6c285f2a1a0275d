"""Runs the prediction layer after each step: writes its KV, and draws the drafts that the step asks for."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.ops import PaddleOps
from pdserve.engine.backends.proposals import following_tokens, proposals_of
from pdserve.engine.backends.sampling import scores
from pdserve.engine.models.decoder import Decoder, Tensor
from pdserve.engine.models.predictor import predict, store
from pdserve.engine.step import ScheduledSequence, Step


class EveryRowOps(PaddleOps):
    """The prediction layer needs the hidden state of every token, and not only of those that are sampled."""

    def sampled_rows(self, x: Tensor) -> Tensor:
        return x


class Drafter:
    def __init__(
        self,
        decoder: Decoder,
        make_ops: Callable[[Step], PaddleOps],
        project: Callable[[Tensor], Iterator[NDArray[np.float32]]],
        block_size: int,
    ) -> None:
        self._decoder = decoder
        self._make_ops = make_ops
        self._project = project
        self._block_size = block_size

    def follow(self, step: Step, ops: PaddleOps, hidden: Tensor, samples: list[int]) -> dict[int, list[int]]:
        """`ops` and `hidden` are those of the step's forward pass. Returns `StepOutput.drafts`."""
        tokens = [token if feed < 0 else samples[feed] for token, feed in zip(*following_tokens(step), strict=True)]
        store(self._decoder, ops, hidden, take_rows(self._decoder.embedding, tokens))
        # The longest runs of drafts come first, so those that go on are always the leading rows.
        proposals = sorted(proposals_of(step), key=lambda proposal: -proposal.item.propose)
        if not proposals:
            return {}
        accepted = [each.item.accepted(samples[each.first_sample :]) for each in proposals]
        rows = [each.first_row + right for each, right in zip(proposals, accepted, strict=True)]
        hidden = take_rows(hidden, rows)
        runs = [[tokens[row]] for row in rows]
        for number in range(proposals[0].item.propose):
            decodes = []
            for each, right, run in zip(proposals, accepted, runs, strict=True):
                if number < each.item.propose:
                    position = each.positions[right + number]
                    blocks = each.blocks[: position // self._block_size + 1]
                    decodes.append(ScheduledSequence(each.item.sequence, position, run[-1:], blocks))
            ops = self._make_ops(decodes)
            hidden = predict(self._decoder, ops, hidden[: len(decodes)], ops.embed(self._decoder.embedding))
            for logits, decode, each, run in zip(self._project(hidden), decodes, proposals, runs, strict=False):
                run.append(int(scores(logits, each.sampling, decode.start + 2).argmax()))
        return {each.item.sequence: run[1:] for each, run in zip(proposals, runs, strict=True)}


def take_rows(matrix: Tensor, numbers: list[int]) -> Tensor:
    return paddle.gather(matrix, from_host(numbers, "int64"))
