"""Runs the prediction layer after each step: writes its KV, and draws the drafts that the step asks for.

The host does not yet know how many drafts were right, so it sends what every case needs and the device picks. The
few launches are queued while the decoder's graph still runs, and need no graph of their own.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from pdserve.engine.backends.cuda import kernels
from pdserve.engine.backends.cuda.decode_attention import PART_WORDS
from pdserve.engine.backends.cuda.edits import upload
from pdserve.engine.backends.cuda.head import download
from pdserve.engine.backends.cuda.inputs import Inputs
from pdserve.engine.backends.cuda.linear import apply_linear
from pdserve.engine.backends.cuda.ops import CudaOps
from pdserve.engine.backends.cuda.sampler import PARAMETER_WORDS, sample
from pdserve.engine.backends.proposals import Proposal, following_tokens, proposals_of
from pdserve.engine.models.decoder import Decoder, Tensor
from pdserve.engine.models.predictor import predict, store
from pdserve.engine.step import Step

Drafts = dict[int, list[int]]

_PLACE_WORDS = 2 + PARAMETER_WORDS  # a position, its slot, and how to draw the draft that comes of it


class Drafter:
    def __init__(
        self, decoder: Decoder, inputs: Inputs, make_ops: Callable[[int], CudaOps], samples: Tensor, block_size: int
    ) -> None:
        self._decoder = decoder
        self._inputs = inputs
        self._make_ops = make_ops
        self._samples = samples
        self._block_size = block_size

    def follow(self, step: Step, hidden: Tensor) -> Callable[[], Drafts]:
        """Comes after the step's samples, with its inputs still in place. `hidden` has a row for each token.

        What it returns may be called once the GPU has done what is queued.
        """
        proposals = list(proposals_of(step))
        following = self._embed(*self._send(*following_tokens(step)))
        starts = self._starts(proposals, hidden) if proposals else None  # before `store` overwrites `hidden`
        store(self._decoder, self._make_ops(len(hidden)), hidden, following)
        if starts is None:
            return dict
        drawn = download(self._draw(proposals, *starts))
        return lambda: {
            each.item.sequence: run[: each.item.propose] for each, run in zip(proposals, drawn.tolist(), strict=True)
        }

    def _starts(self, proposals: list[Proposal], hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each: how many of its drafts were right, and the hidden state and the sample that follow those."""
        shape = (len(proposals), 1 + max(each.item.drafts for each in proposals))
        # No sample equals the padding.
        drafts = np.full(shape, -1)
        checks = np.zeros(shape, np.int32)
        for row, each in enumerate(proposals):
            count = each.item.drafts
            drafts[row, :count] = each.item.tokens[len(each.item.tokens) - count :]
            checks[row, :count] = range(each.first_sample, each.first_sample + count)
        firsts = [each.first_row for each in proposals], [each.first_sample for each in proposals]
        guesses, their_samples, first_rows, first_samples = self._send(drafts, checks, *firsts)
        accepted = (self._samples[their_samples] == guesses).cumprod(1).sum(1)
        return accepted, hidden[first_rows + accepted], self._samples[first_samples + accepted]

    def _draw(self, proposals: list[Proposal], accepted: Tensor, hidden: Tensor, tokens: Tensor) -> Tensor:
        """-> [proposal, draft]. All rows make as many as the longest run needs."""
        count = len(proposals)
        rounds = max(each.item.propose for each in proposals)
        width = rounds + max(each.item.drafts for each in proposals)
        # The keys are cut for each row's first position, and its last part then grows with the row.
        lengths = [each.positions.start + 1 for each in proposals]
        blocks, parts, last_parts = self._inputs.plan_decodes([each.blocks for each in proposals], lengths)
        all_places = np.concatenate([self._places(each, width) for each in proposals])
        table, cuts, lasts, places, firsts, no_feeds = self._send(
            blocks, parts, last_parts, all_places, np.arange(count) * width, [-1] * count
        )
        device = self._inputs.device
        ops = self._make_ops(count)
        runs = []
        device["blocks"][: len(table)].copy_(table)
        device["parts"][: len(cuts)].copy_(cuts)
        ops.attention.plan_decodes(count)
        key_ends = device["parts"][3::PART_WORDS]
        firsts = firsts + accepted
        for number in range(rounds):
            place = places[firsts + number]
            device["positions"][:count] = place[:, 0]
            device["slots"][:count] = place[:, 1]
            key_ends[lasts] = place[:, 0] + 1
            parameters = place[:, 2:].clone(memory_format=torch.contiguous_format)
            # Kernels that start early read the tables above at once. This one waits for all before it, so they may.
            following = self._embed(tokens, no_feeds)
            hidden = predict(self._decoder, ops, hidden, following)
            sample(self._decoder.logits(hidden, apply_linear), parameters, tokens := torch.empty_like(tokens))
            runs.append(tokens)
        return torch.stack(runs, 1)

    def _places(self, proposal: Proposal, width: int) -> NDArray[np.int32]:
        """[width, word]. A row that goes past its last position stays there, and writes no KV."""
        places = np.zeros((width, _PLACE_WORDS), np.int32)
        blocks = proposal.blocks
        size = self._block_size
        places[:, :2] = proposal.positions[-1], -1
        for place, position in zip(places, proposal.positions, strict=False):
            place[:2] = position, blocks[position // size] * size + position % size
            place[2:] = np.frombuffer(self._inputs.pack(proposal.sampling, position + 2), np.int32)
        return places

    def _embed(self, tokens: Tensor, feeds: Tensor) -> Tensor:
        return kernels.embed(self._decoder.embedding, tokens, feeds, self._samples)

    def _send(self, *tables: list[int] | NDArray[np.integer]) -> list[Tensor]:
        """In one copy. Each starts at a multiple of 16 bytes, or Triton would compile again for it."""
        arrays = [np.asarray(table, np.int32) for table in tables]
        padded = [np.append(array, np.zeros(-array.size % 4, np.int32)) for array in arrays]
        sent = upload(padded, self._samples).split([len(each) for each in padded])
        return [tensor[: array.size].view(array.shape) for tensor, array in zip(sent, arrays, strict=True)]
