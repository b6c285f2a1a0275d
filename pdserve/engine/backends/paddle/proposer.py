"""Runs the MTP layer after each step: writes its KV, and proposes the drafts that the step asks for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pdserve.engine.backends.paddle.ops import PaddleOps, take_rows
from pdserve.engine.backends.proposals import DRAFT_DISTANCE, Proposal, next_tokens, proposals_of
from pdserve.engine.backends.sampling import scores
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.proposer import MTPLayer
from pdserve.engine.step import ScheduledSequence, Step


@dataclass(slots=True)
class _Drafting:
    """One sequence's drafts so far, and the layer's next input."""

    proposal: Proposal
    position: int
    token: int
    drafts: list[int] = field(default_factory=list)

    def next_decode(self) -> ScheduledSequence:
        item = self.proposal.item
        return ScheduledSequence(
            sequence=item.sequence,
            start=self.position,
            tokens=[self.token],
            blocks=item.blocks,
            media=item.media,
            rope_shift=item.rope_shift,
        )

    def add_draft(self, logits: NDArray[np.float32]) -> None:
        self.token = int(scores(logits, self.proposal.sampling, self.position + DRAFT_DISTANCE).argmax())
        self.drafts.append(self.token)
        self.position += 1


class PaddleProposer:
    def __init__(
        self,
        mtp: MTPLayer,
        *,
        embedding: Tensor,
        plan: Callable[[Step], PaddleOps],
        project: Callable[[Tensor], Iterator[NDArray[np.float32]]],
    ) -> None:
        self._mtp = mtp
        self._embedding = embedding
        self._plan = plan
        self._project = project

    def propose(self, step: Step, ops: PaddleOps, hidden: Tensor, samples: list[int]) -> dict[int, list[int]]:
        """Returns `StepOutput.drafts`. `ops` and `hidden`, with a row for each token, are from the forward pass."""
        known_tokens, feeds = next_tokens(step)
        tokens = [token if feed < 0 else samples[feed] for token, feed in zip(known_tokens, feeds, strict=True)]
        self._mtp.fill_cache(ops, hidden, take_rows(self._embedding, tokens))

        # Those that want the most drafts come first, so the sequences that go on are always the leading rows.
        proposals = sorted(proposals_of(step), key=lambda proposal: -proposal.item.propose)
        if not proposals:
            return {}
        sequences = []
        start_rows = []
        for proposal in proposals:
            num_accepted = proposal.item.accepted(samples[proposal.first_sample :])
            row = proposal.first_row + num_accepted
            start_rows.append(row)
            sequences.append(_Drafting(proposal, position=proposal.positions[num_accepted], token=tokens[row]))

        hidden = take_rows(hidden, start_rows)
        for depth in range(proposals[0].item.propose):
            active = [sequence for sequence in sequences if depth < sequence.proposal.item.propose]
            ops = self._plan([sequence.next_decode() for sequence in active])
            hidden = self._mtp.forward(ops, hidden[: len(active)], ops.embed(self._embedding))
            for sequence, logits in zip(active, self._project(hidden), strict=True):
                sequence.add_draft(logits)
        return {sequence.proposal.item.sequence: sequence.drafts for sequence in sequences}
