"""Runs the MTP layer after each step: writes its KV, and proposes the drafts that the step asks for.

The host does not yet know how many drafts were accepted, so it sends what every case needs and the device picks. The
few launches are queued while the decoder's graph still runs, so they need no graph of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.inputs import Batch, Inputs
from pdserve.engine.backends.cuda.linear import apply_linear
from pdserve.engine.backends.cuda.mixer_kernel import CudaMixerKernel
from pdserve.engine.backends.cuda.ops import CudaOps
from pdserve.engine.backends.cuda.sampler import PARAMETER_WORDS, sample
from pdserve.engine.backends.cuda.staging import Integers, download, upload_arrays
from pdserve.engine.backends.proposals import DRAFT_DISTANCE, Proposal, next_tokens, proposals_of
from pdserve.engine.layers.mrope import NUM_AXES, rope_positions
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.decoder import Decoder

Drafts = dict[int, list[int]]

# A candidate is a position at which the layer may run. Its words are the position, the position's slot in the pool,
# the sampler's parameters for the draft that comes of it, and the positions that M-RoPE rotates by.
_POSITION = 0
_SLOT = 1
_SAMPLING = slice(2, 2 + PARAMETER_WORDS)
_ROPE_POSITIONS = slice(_SAMPLING.stop, _SAMPLING.stop + NUM_AXES)
_CANDIDATE_WORDS = _ROPE_POSITIONS.stop


@dataclass(frozen=True, slots=True)
class _Starts:
    """Where each proposal starts from. These are tensors on the device, with a row for each proposal."""

    num_accepted: Tensor
    hidden: Tensor
    tokens: Tensor


class CudaProposer:
    def __init__(
        self,
        decoder: Decoder,
        *,
        inputs: Inputs,
        mixer_kernels: list[CudaMixerKernel],
        make_ops: Callable[[int], CudaOps],
        samples: Tensor,
    ) -> None:
        assert decoder.proposer
        self._decoder = decoder
        self._mtp = decoder.proposer
        self._mixer_kernel = mixer_kernels[self._mtp.layer.index]
        self._inputs = inputs
        self._make_ops = make_ops
        self._samples = samples

    def propose(self, batch: Batch, hidden: Tensor) -> Callable[[], Drafts]:
        """Call this after the step's sampling, with its inputs still staged. `hidden` has a row for each token.

        What it returns may be called once the GPU has done all that is queued.
        """
        proposals = proposals_of(batch.step)
        tokens, feeds = self._upload(*next_tokens(batch.step))
        next_embeddings = self._embed(tokens, feeds)
        # This comes before `fill_cache`, which overwrites `hidden`.
        starts = self._find_starts(proposals, hidden) if proposals else None
        self._mtp.fill_cache(self._make_ops(len(hidden)), hidden, next_embeddings)
        if starts is None:
            return dict
        drafts = download(self._draft(batch, proposals, starts))
        return partial(_read_drafts, proposals, drafts)

    def _find_starts(self, proposals: list[Proposal], hidden: Tensor) -> _Starts:
        # Each row of drafts ends with padding, which no sample equals.
        shape = (len(proposals), 1 + max(proposal.item.drafts for proposal in proposals))
        host_drafts = np.full(shape, -1)
        host_sample_numbers = np.zeros(shape, np.int32)
        for row, proposal in enumerate(proposals):
            count = proposal.item.drafts
            host_drafts[row, :count] = proposal.item.draft_tokens
            host_sample_numbers[row, :count] = range(proposal.first_sample, proposal.first_sample + count)
        drafts, sample_numbers, first_rows, first_samples = self._upload(
            host_drafts,
            host_sample_numbers,
            [proposal.first_row for proposal in proposals],
            [proposal.first_sample for proposal in proposals],
        )
        num_accepted = (self._samples[sample_numbers] == drafts).cumprod(1).sum(1)
        return _Starts(
            num_accepted=num_accepted,
            hidden=hidden[first_rows + num_accepted],
            tokens=self._samples[first_samples + num_accepted],
        )

    def _draft(self, batch: Batch, proposals: list[Proposal], starts: _Starts) -> Tensor:
        """Returns [proposal, draft]. Every proposal gets as many drafts as the one that wants the most."""
        count = len(proposals)
        max_depth = max(proposal.item.propose for proposal in proposals)
        num_candidates = max_depth + max(proposal.item.drafts for proposal in proposals)
        candidates, first_candidates, no_feeds = self._upload(
            np.concatenate([self._candidates(proposal, num_candidates) for proposal in proposals]),
            np.arange(count) * num_candidates,
            [-1] * count,
        )
        self._mixer_kernel.plan_drafts(
            table_offsets=[batch.table_offsets[proposal.index] for proposal in proposals],
            min_lengths=[proposal.positions.start + 1 for proposal in proposals],
        )
        ops = self._make_ops(count)
        start_candidates = first_candidates + starts.num_accepted
        hidden = starts.hidden
        tokens = starts.tokens
        drafts = []
        for depth in range(max_depth):
            chosen = candidates[start_candidates + depth]
            self._inputs.positions.device[:count] = chosen[:, _POSITION]
            self._inputs.slots.device[:count] = chosen[:, _SLOT]
            if staged := self._inputs.rope_positions:
                staged.device[: count * NUM_AXES].view(count, NUM_AXES).copy_(chosen[:, _ROPE_POSITIONS])
            self._mixer_kernel.set_draft_positions(chosen[:, _POSITION])
            sampling_parameters = chosen[:, _SAMPLING].clone(memory_format=torch.contiguous_format)
            # The layer's kernels read the vectors above before they wait for the kernels ahead of them. That is safe
            # because the embedding kernel comes in between, and it does wait.
            next_embeddings = self._embed(tokens, no_feeds)
            hidden = self._mtp.forward(ops, hidden, next_embeddings)
            tokens = torch.empty_like(tokens)
            sample(self._decoder.logits(hidden, apply_linear), sampling_parameters, tokens)
            drafts.append(tokens)
        return torch.stack(drafts, 1)

    def _candidates(self, proposal: Proposal, num_candidates: int) -> NDArray[np.int32]:
        """Returns [candidate, word]. Candidates beyond the proposal's last position stay there, and write no KV."""
        candidates = np.zeros((num_candidates, _CANDIDATE_WORDS), np.int32)
        candidates[:, _POSITION] = proposal.positions[-1]
        candidates[:, _SLOT] = -1
        for candidate, position in zip(candidates, proposal.positions, strict=False):
            parameters = self._inputs.pack_sampling(proposal.sampling, position + DRAFT_DISTANCE)
            candidate[_POSITION] = position
            candidate[_SLOT] = self._inputs.slot(proposal.item.blocks, position)
            candidate[_SAMPLING] = np.frombuffer(parameters, np.int32)
        if self._inputs.rope_positions:
            candidates[: len(proposal.positions), _ROPE_POSITIONS] = rope_positions(proposal.item, proposal.positions)
        return candidates

    def _embed(self, tokens: Tensor, feeds: Tensor) -> Tensor:
        return kernels.embed(self._decoder.embedding, tokens, feeds, self._samples)

    def _upload(self, *arrays: Integers) -> list[Tensor]:
        return upload_arrays(*arrays, like=self._samples)


def _read_drafts(proposals: list[Proposal], drafts: Tensor) -> Drafts:
    rows = zip(proposals, drafts.tolist(), strict=True)
    return {proposal.item.sequence: row[: proposal.item.propose] for proposal, row in rows}
