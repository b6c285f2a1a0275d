"""Queues steps on the GPU without waiting for it: small steps as CUDA graphs, and the rest kernel by kernel."""

from bisect import bisect_left
from functools import partial

import torch

from pdengine.backends.cuda.attention import Attention, make_workspace
from pdengine.backends.cuda.head import Head
from pdengine.backends.cuda.inputs import Inputs
from pdengine.backends.cuda.ops import CudaOps, apply_linear
from pdengine.model.config import ModelConfig
from pdengine.model.decoder import Decoder, Tensor
from pdengine.step import Item, Step, count_decodes

_MAX_GRAPH_BATCH = 512
# A short chunk replays a decode graph too, a row for each token. Each row reads its context anew, and up to this
# many keys that costs less than launching the kernels one by one.
_MAX_REREAD_KEYS = 1 << 16


class Runner:
    def __init__(
        self, decoder: Decoder, config: ModelConfig, block_size: int, max_len: int, max_tokens: int, max_items: int
    ) -> None:
        self._decoder, self._config, self._block_size, self._max_items = decoder, config, block_size, max_items
        self._inputs = Inputs(max_tokens, max_items, -(-max_len // block_size), block_size, config.vocab_size)
        self._rope = torch.from_numpy(config.rope.table(config.head_dim, max_len)).cuda()
        self.head = Head(lambda rows: decoder.logits(rows, apply_linear), self._inputs.device["sampling"], max_items)
        self._make_attention = partial(
            Attention,
            config,
            block_size,
            decoder.embedding.dtype,
            self._inputs,
            make_workspace(config, min(max_items, _MAX_GRAPH_BATCH)),
        )
        self._attention = self._make_attention()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Attention, Tensor]] = {}
        self._graph_batches: list[int] = []
        self._staged = torch.cuda.Event()

    def use_pool(self, blocks: Tensor) -> None:
        """`blocks` is [block, bytes]. Graphs are captured after this, since they keep its address."""
        shape = self._config.block_shape(self._block_size)
        self._pool = blocks.view(self._decoder.embedding.dtype).view(-1, *shape)
        self._kv = [(self._pool[:, :, layer, 0], self._pool[:, :, layer, 1]) for layer in range(shape[1])]

    def capture_graphs(self) -> None:
        largest = min(self._max_items, _MAX_GRAPH_BATCH)
        batches = sorted({size for size in (1, 2, 4, 8, 24, *range(16, largest, 16), largest) if size <= largest})
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for batch in reversed(batches):  # The largest first, so that the others reuse its memory.
                attention = self._make_attention(batch)
                self._inputs.stage([], padding=batch)
                attention.plan(batch, batch)
                ops = self._ops(attention, batch, batch)
                self._decoder.forward(ops, sample=True)  # Whatever is loaded on first use must not be captured.
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=memory, capture_error_mode="thread_local")  # NCCL has threads of its own.
                hidden = self._decoder.forward(ops, sample=True)
                graph.capture_end()
                self._graphs[batch] = (graph, attention, hidden)
        self._graph_batches = batches

    def forward(self, step: Step) -> Tensor | None:
        """Returns the logits, if the step samples. `head.sample` finishes the step."""
        # The pinned buffers, ours and FlashInfer's, are about to be rewritten.
        self._staged.synchronize()
        for item in step:
            if item.seal:
                self._pool[item.blocks[-1], :, :, :, item.end % self._block_size :].zero_()
        num_tokens = sum(len(item.tokens) for item in step)
        num_scored = sum(len(item.scoring.tokens) for item in step if item.scoring)
        num_samples = num_scored + sum(item.sampling is not None for item in step)
        fitting = bisect_left(self._graph_batches, num_tokens)
        reread_keys = sum((len(item.tokens) - 1) * item.end for item in step)
        if fitting < len(self._graph_batches) and reread_keys <= _MAX_REREAD_KEYS and not num_scored:
            hidden = self._replay(_as_decodes(step, self._block_size), self._graph_batches[fitting], num_samples)
        else:
            self._inputs.stage(step)
            self._attention.plan(count_decodes(step), len(step))
            self._staged.record()
            hidden = self._decoder.forward(self._ops(self._attention, num_tokens, num_samples), sample=num_samples > 0)
        return self.head.forward(step, hidden if num_samples else None)

    def _replay(self, rows: Step, batch: int, num_samples: int) -> Tensor:
        graph, attention, hidden = self._graphs[batch]
        self._inputs.stage(rows, padding=batch - len(rows))
        attention.plan(batch, batch)
        self._staged.record()
        graph.replay()
        return self._ops(attention, len(rows), num_samples).sampled_rows(hidden[: len(rows)])

    def _ops(self, attention: Attention, num_tokens: int, num_samples: int) -> CudaOps:
        shared = (self._kv, self._rope, self.head.samples, self._config.norm_eps)
        return CudaOps(self._inputs, attention, *shared, num_tokens, num_samples)


def _as_decodes(step: Step, block_size: int) -> Step:
    """A row for each token. That stays causal, since a layer writes the KV of all rows before any attends."""
    rows = []
    for item in step:
        if len(item.tokens) == 1:
            rows.append(item)
            continue
        for position, token in enumerate(item.tokens, item.start):
            rows.append(Item(item.sequence, position, [token], item.blocks[: position // block_size + 1]))
        rows[-1].sampling = item.sampling
    return rows
