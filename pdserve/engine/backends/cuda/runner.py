"""Queues steps on the GPU without waiting for it.

Decodes replay one CUDA graph, in which a draft is one more row. Steps with chunks replay a graph from each layer's
attention to the next, and those that are long enough to hide their launches go kernel by kernel.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from pdserve.common.arithmetic import ceil_div
from pdserve.engine.backends.cuda.attention import Attention, LayerKv
from pdserve.engine.backends.cuda.drafter import Drafter, Drafts
from pdserve.engine.backends.cuda.graphs import PiecewiseGraph
from pdserve.engine.backends.cuda.head import Head
from pdserve.engine.backends.cuda.inputs import Inputs
from pdserve.engine.backends.cuda.linear import apply_linear
from pdserve.engine.backends.cuda.ops import CudaOps
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Decoder, Tensor
from pdserve.engine.step import ScheduledSequence, Step, count_samples

_WHOLE_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 513, 16))
_PIECEWISE_SIZES = (16, *range(32, 512, 32), *range(512, 1024, 64), *range(1024, 3073, 256))
# Tokens times the hidden size, above which a layer takes an H100 longer than its launches take the host.
_MAX_PIECEWISE_ELEMENTS = 3 << 20
# A short chunk replays a decode graph too, a row for each token. Each row reads its context anew, and up to this
# many keys that costs less than a replay in pieces. Drafts do not count: their few rows read the same keys at once.
_MAX_REREAD_KEYS = 1 << 14


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        config: ModelSpec,
        block_size: int,
        max_len: int,
        max_tokens: int,
        max_items: int,
        fp8_kv: bool,
    ) -> None:
        self._decoder = decoder
        self._config = config
        self._block_size = block_size
        self._max_tokens = max_tokens
        self._max_items = max_items
        self._fp8_kv = fp8_kv
        self._inputs = Inputs(config, max_tokens, max_items, ceil_div(max_len, block_size), block_size)
        self._rope = torch.from_numpy(config.rope.table(config.head_dim, max_len)).cuda()
        self.head = Head(lambda rows: decoder.logits(rows, apply_linear), self._inputs.device["sampling"], max_items)
        self._attention = Attention(config, block_size, decoder.embedding.dtype, self._inputs, fp8_kv)
        self._whole: dict[int, PiecewiseGraph] = {}  # by tokens, the most first
        self._piecewise: dict[int, PiecewiseGraph] = {}
        self._staged = torch.cuda.Event()
        self._drafter = Drafter(decoder, self._inputs, self._ops, self.head.samples, block_size)
        self._undrafted: tuple[Step, Tensor] | None = None

    def use_pool(self, blocks: Tensor) -> None:
        """`blocks` is [block, bytes]. Graphs are captured after this, since they keep its address."""
        shape = self._config.block_shape(self._block_size)
        self._pool = blocks.view(torch.uint8 if self._fp8_kv else self._decoder.embedding.dtype).view(-1, *shape)
        self._kv = [
            LayerKv(self._pool[:, :, layer, 0], self._pool[:, :, layer, 1], scales if self._fp8_kv else None)
            for layer, scales in enumerate(self._decoder.kv_scales)
        ]

    def warm_up_attention(self) -> None:
        """Reads the pool's first block."""
        if self._max_tokens > 1:
            step = [ScheduledSequence(0, 0, [0, 0], [0] * ceil_div(2, self._block_size))]
            self._inputs.stage(step)
            self._attention.warm_up(step, self._kv[0])
            torch.cuda.synchronize()

    def capture_graphs(self) -> None:
        most_tokens = min(self._max_tokens, _MAX_PIECEWISE_ELEMENTS // self._config.hidden_size)
        memory = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._inputs.stage([], max(most_tokens, self._max_items))
            for size in _up_to(_PIECEWISE_SIZES, most_tokens):  # The largest first, so that others reuse its memory.
                self._attention.plan_decodes(0)
                self._piecewise[size] = self._record(memory, size, piecewise=True)
            for size in _up_to(_WHOLE_SIZES, self._max_items):
                self._attention.plan_decodes(size)
                self._whole[size] = self._record(memory, size, piecewise=False)

    def forward(self, step: Step) -> Tensor | None:
        """Returns the logits, if the step samples. `head.sample` finishes the step."""
        # The pinned buffers, ours and FlashInfer's, are about to be rewritten.
        self._staged.synchronize()
        for item in step:
            if item.seal:
                self._pool[item.blocks[item.end // self._block_size], :, :, :, item.end % self._block_size :].zero_()
        num_tokens = sum(len(item.tokens) for item in step)
        num_scored = sum(len(item.scoring.tokens) for item in step if item.scoring)
        num_samples = num_scored + count_samples(step)
        reread_keys = sum((len(item.tokens) - 1 - item.drafts) * item.end for item in step)
        kept = num_tokens if self._decoder.predictor else num_samples  # It needs every token's hidden state.
        if not num_scored and reread_keys <= _MAX_REREAD_KEYS and (size := _fitting(self._whole, num_tokens)):
            self._inputs.stage(step, size, as_decodes=True)
            self._staged.record()
            hidden = self._whole[size].replay()[:num_tokens]
            hidden = self._ops(num_tokens, kept).sampled_rows(hidden)
        else:
            size = 0 if num_scored else _fitting(self._piecewise, num_tokens)
            self._inputs.stage(step, size)
            self._attention.plan(step)
            self._staged.record()
            if size:
                hidden = self._piecewise[size].replay()[:kept]
            else:
                hidden = self._decoder.forward(self._ops(num_tokens, kept), sample=kept > 0)
        if self._decoder.predictor:
            self._undrafted = step, hidden
            hidden = self._ops(num_tokens, num_samples).sampled_rows(hidden)
        return self.head.forward(step, hidden if num_samples else None)

    def draft(self) -> Callable[[], Drafts]:
        """With a prediction layer, this ends each step, once `head.samples` has its samples."""
        assert self._undrafted
        (step, hidden) = self._undrafted
        self._undrafted = None
        return self._drafter.follow(step, hidden)

    def _record(self, memory: tuple[int, int], size: int, *, piecewise: bool) -> PiecewiseGraph:
        """A whole graph yields every row. One in pieces yields those that are needed, followed by spare ones."""
        recording = PiecewiseGraph(memory)
        ops = self._ops(size, size)
        if piecewise and not self._decoder.predictor:
            ops = replace(ops, num_samples=min(size, self._max_items))
        self._decoder.forward(ops, sample=True)  # Whatever is loaded on first use must not be captured.
        torch.cuda.current_stream().synchronize()
        ops = replace(ops, recording=recording if piecewise else None)
        recording.capture(partial(self._decoder.forward, ops, sample=True))
        return recording

    def _ops(self, num_tokens: int, num_samples: int | None = None) -> CudaOps:
        shared = (self._inputs, self._attention, self._kv, self._rope, self.head.samples, self._config.norm_eps)
        return CudaOps(*shared, num_tokens, None if num_samples == num_tokens else num_samples)


def _up_to(sizes: tuple[int, ...], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes}, reverse=True)


def _fitting(recordings: dict[int, PiecewiseGraph], num_tokens: int) -> int:
    """The smallest size that holds so many tokens, or 0."""
    return next((size for size in reversed(recordings) if size >= num_tokens), 0)
