"""Queues steps on the GPU without waiting for it.

A step of decodes replays one full CUDA graph, in which a draft is one more row. A step with chunks replays a piecewise
graph, which leaves attention out. A step that is long enough to hide its launches runs without a graph. So does
a step with tokens of media, so that the graphs spend nothing on them.
"""

from collections.abc import Callable
from functools import partial

import torch

from pdserve.common.arithmetic import ceil_div
from pdserve.common.settings import EngineSettings
from pdserve.engine.backends.capacity import encoder_cache_tokens, max_item_tokens, wanted_model_len
from pdserve.engine.backends.cuda.encoder_ops import CudaEncoderOps
from pdserve.engine.backends.cuda.graphs import PiecewiseGraph
from pdserve.engine.backends.cuda.head import Head
from pdserve.engine.backends.cuda.inputs import Batch, Inputs
from pdserve.engine.backends.cuda.linear import apply_linear
from pdserve.engine.backends.cuda.mixer_kernel import CudaKernelContext, CudaMixerKernel
from pdserve.engine.backends.cuda.ops import CudaOps
from pdserve.engine.backends.cuda.proposer import CudaProposer, Drafts
from pdserve.engine.backends.media_embeddings import MediaEmbeddings
from pdserve.engine.backends.mixer_kernels import MixerKernels
from pdserve.engine.backends.modalities import find_modalities
from pdserve.engine.cache.dummy import DummyBlocks
from pdserve.engine.cache.groups import BlockLayout
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.models.decoder import Decoder
from pdserve.engine.models.spec import ModelSpec
from pdserve.engine.step import ScheduledSequence, Step, count_samples

# The numbers of rows that graphs are captured for.
_FULL_GRAPH_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 513, 16))
_PIECEWISE_GRAPH_SIZES = (16, *range(32, 512, 32), *range(512, 1536, 64), *range(1536, 3073, 256))
# With more tokens times hidden size than this, a layer takes an H100 longer than its launches take the host. A
# slow host needs 20 ms to launch an 8B model kernel by kernel, and the tokens of the step before would wait for that.
_MAX_PIECEWISE_ELEMENTS = 6 << 20
# A short chunk replays a full graph too, with a row for each token. Each row reads the context anew, and up to this
# many keys that costs less than a piecewise replay. Drafts do not count, as their few rows read the same keys at once.
_MAX_REREAD_KEYS = 1 << 14
# In a full graph, recurrent layers take a chunk's tokens one after another. Longer chunks are quicker in tiles.
_MAX_STEPWISE_TOKENS = 16
_WARM_UP_ITEM_SIZES = (4, 64, 256, 1024, 4096)  # In tokens.


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        spec: ModelSpec,
        settings: EngineSettings,
        layout: BlockLayout,
        *,
        max_tokens: int,
        max_samples: int,
    ) -> None:
        self._decoder = decoder
        self._spec = spec
        self._layout = layout
        self._block_size = settings.block_size
        self._max_tokens = max_tokens
        self._max_samples = max_samples
        max_model_len = wanted_model_len(spec, settings)
        self._inputs = Inputs(
            max_tokens=max_tokens,
            max_samples=max_samples,
            max_blocks=ceil_div(max_model_len, settings.block_size),
            block_size=settings.block_size,
            vocab_size=spec.vocab_size,
            window_blocks=layout.shape.window_blocks,
            has_mrope=spec.has_mrope,
        )
        context = CudaKernelContext(
            shard=spec.shard,
            layout=layout,
            block_size=settings.block_size,
            max_model_len=max_model_len,
            norm_eps=spec.norm_eps,
            fp8_kv=settings.fp8_kv,
            dtype=decoder.embedding.dtype,
            inputs=self._inputs,
        )
        self._kernels = MixerKernels[CudaMixerKernel]("cuda", decoder.running_layers, context)
        self._inputs.buffer.allocate()
        self._uploaded = torch.cuda.Event()

        self.head = Head(
            lambda hidden: decoder.logits(hidden, apply_linear),
            sampling_parameters=self._inputs.sampling.device,
            max_samples=max_samples,
        )
        # Graphs are kept by their number of rows, with the largest first.
        self._full_graphs: dict[int, PiecewiseGraph] = {}
        self._piecewise_graphs: dict[int, PiecewiseGraph] = {}

        self._max_item_tokens = max_item_tokens(spec, settings)
        self._encoder_ops = CudaEncoderOps(decoder.embedding.dtype, decoder.embedding.device)
        self._vision_token_ids = spec.vision_token_ids
        self._media = None
        if decoder.encoder:
            self._media = MediaEmbeddings(
                decoder.encoder,
                self._encoder_ops,
                num_slots=encoder_cache_tokens(spec, settings),
                hidden_size=spec.hidden_size,
            )

        self._proposer = None
        self._pending_proposal: Callable[[], Callable[[], Drafts]] | None = None
        if decoder.proposer:
            self._proposer = CudaProposer(
                decoder,
                inputs=self._inputs,
                mixer_kernels=self._kernels.by_layer,
                make_ops=self._make_ops,
                samples=self.head.samples,
            )

    def use_pool(self, blocks: Tensor) -> None:
        """`blocks` is uint8 [block, byte]. Graphs keep its address, so they must be captured after this."""
        layout = self._layout
        self._kernels.use_pool(blocks.view(len(blocks), len(layout.shards), layout.layers_per_block, -1))

    def warm_up_mixers(self) -> None:
        """This reads the pool's first block."""
        if self._max_tokens > 1:
            blocks = DummyBlocks(self._layout.shape, block_size=self._block_size, num_blocks=1)
            chunk = blocks.assign(ScheduledSequence(sequence=0, start=0, tokens=[0, 0], blocks=[]))
            batch = self._stage([chunk], padded_rows=0, as_decodes=False)
            for kernel in self._kernels.distinct:
                kernel.warm_up(batch)
            torch.cuda.synchronize()

    def warm_up_encoder(self) -> None:
        """The largest item comes first, so that the others, for which cuBLAS has other kernels, reuse its memory."""
        if self._media:
            for num_tokens in _descending_sizes(
                (self._max_item_tokens, *_WARM_UP_ITEM_SIZES), limit=self._max_item_tokens
            ):
                self._media.rehearse(num_tokens)

    def capture_graphs(self) -> None:
        max_piecewise_tokens = min(self._max_tokens, _MAX_PIECEWISE_ELEMENTS // self._spec.hidden_size)
        memory_pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for size in _descending_sizes(_PIECEWISE_GRAPH_SIZES, limit=max_piecewise_tokens):
                self._piecewise_graphs[size] = self._capture(memory_pool, size, piecewise=True)
            for size in _descending_sizes(_FULL_GRAPH_SIZES, limit=self._max_samples):
                self._full_graphs[size] = self._capture(memory_pool, size, piecewise=False)

    def forward(self, step: Step) -> Tensor | None:
        """Returns the logits, if the step samples. `head.sample` and then `propose` finish the step."""
        num_tokens = sum(len(item.tokens) for item in step)
        num_scored = sum(len(item.scoring.tokens) for item in step if item.scoring)
        num_logit_rows = num_scored + count_samples(step)
        # A proposer needs the hidden state of every token.
        num_kept_rows = num_tokens if self._proposer else num_logit_rows

        media = self._media.prepare(step) if self._media else None
        modalities = find_modalities(step, self._vision_token_ids, self._encoder_ops)
        suits_graph = not num_scored and not media and not modalities
        reread_keys = sum((len(item.tokens) - 1 - item.drafts) * item.end for item in step)
        suits_full_graph = suits_graph and reread_keys <= _MAX_REREAD_KEYS
        if suits_full_graph and self._layout.state:
            suits_full_graph = all(len(item.tokens) - item.drafts <= _MAX_STEPWISE_TOKENS for item in step)
        if suits_full_graph and (size := _smallest_size(self._full_graphs, num_tokens)):
            batch = self._stage(step, padded_rows=size, as_decodes=True)
            hidden = self._full_graphs[size].replay()[:num_tokens]
            hidden = self._make_ops(num_tokens, num_kept_rows).sampled_rows(hidden)
        elif suits_graph and (size := _smallest_size(self._piecewise_graphs, num_tokens)):
            batch = self._stage(step, padded_rows=size, as_decodes=False)
            hidden = self._piecewise_graphs[size].replay()[:num_kept_rows]
        else:
            batch = self._stage(step, padded_rows=0, as_decodes=False)
            ops = self._make_ops(num_tokens, num_kept_rows)
            ops.modalities = modalities
            hidden = self._decoder.forward(ops, sample=num_kept_rows > 0, media=media)

        if self._proposer:
            self._pending_proposal = partial(self._proposer.propose, batch, hidden)
            hidden = self._make_ops(num_tokens, num_logit_rows).sampled_rows(hidden)
        return self.head.forward(step, hidden if num_logit_rows else None)

    def propose(self) -> Callable[[], Drafts]:
        """With a proposer, this ends every step, once `head.samples` holds the step's samples."""
        propose = self._pending_proposal
        assert propose
        self._pending_proposal = None
        return propose()

    def _stage(self, step: Step, *, padded_rows: int, as_decodes: bool) -> Batch:
        # The pinned buffers, both ours and FlashInfer's, are about to be written again.
        self._uploaded.synchronize()
        batch = self._inputs.stage(step, padded_rows=padded_rows, as_decodes=as_decodes)
        self._kernels.plan(batch)
        self._inputs.buffer.upload()
        self._uploaded.record()
        return batch

    def _capture(self, memory_pool: tuple[int, int], size: int, *, piecewise: bool) -> PiecewiseGraph:
        """A full graph yields every row. A piecewise one yields the rows that are kept, followed by spare ones."""
        self._stage([], padded_rows=size, as_decodes=not piecewise)
        ops = self._make_ops(size)
        if piecewise and not self._proposer:
            ops.num_kept_rows = min(size, self._max_samples)
        # Whatever is compiled or loaded on first use must not be captured.
        self._decoder.forward(ops, sample=True)
        torch.cuda.current_stream().synchronize()
        graph = PiecewiseGraph(memory_pool)
        ops.piecewise_graph = graph if piecewise else None
        graph.capture(partial(self._decoder.forward, ops, sample=True))
        return graph

    def _make_ops(self, num_tokens: int, num_kept_rows: int | None = None) -> CudaOps:
        return CudaOps(
            inputs=self._inputs,
            mixer_kernels=self._kernels.by_layer,
            collectives=self._decoder.collectives,
            previous_samples=self.head.samples,
            norm_eps=self._spec.norm_eps,
            num_tokens=num_tokens,
            num_kept_rows=None if num_kept_rows == num_tokens else num_kept_rows,
            piecewise_graph=None,
        )


def _descending_sizes(sizes: tuple[int, ...], *, limit: int) -> list[int]:
    """The largest graph is captured first, so that the others can reuse its memory."""
    return sorted({min(size, limit) for size in sizes}, reverse=True)


def _smallest_size(graphs: dict[int, PiecewiseGraph], num_tokens: int) -> int | None:
    return next((size for size in reversed(graphs) if size >= num_tokens), None)
