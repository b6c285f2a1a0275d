"""The case for latent attention, whose kernels are launched by classes that own their buffers."""

from dataclasses import replace

import numpy as np
import torch

from pdserve.engine.backends.cuda.latent_attention.absorbed import AbsorbedAttention
from pdserve.engine.backends.cuda.latent_attention.cache import norm_rope_and_store
from pdserve.engine.backends.cuda.latent_attention.expanded import ExpandedAttention, Segment
from pdserve.engine.backends.cuda.staging import StagedVector, StagingBuffer
from pdserve.engine.layers.latent_attention import INNER_NORM_EPS, LatentAttention
from pdserve.engine.layers.rope import Rope

_ROWS = 4
_V2_LITE = LatentAttention(
    hidden_size=2048,
    total_heads=16,
    query_rank=None,
    latent_dim=512,
    rope_dim=64,
    nope_dim=128,
    value_dim=128,
    rope=Rope(rope_theta=1e4),
    rope_interleaved=True,
    has_bias=False,
)
# With GLM-4.7-Flash and DeepSeek-V3, these take every tiling.
_MIXERS = (_V2_LITE, replace(_V2_LITE, total_heads=20, nope_dim=192, value_dim=256), replace(_V2_LITE, total_heads=128))


class _MetaBuffer(StagingBuffer):
    """Its vectors need neither pinned memory nor a GPU."""

    def add(self, size: int) -> StagedVector:
        vector = StagedVector(size)
        vector.host = np.zeros(size, np.int32)
        vector.device = torch.empty(size, dtype=torch.int32, device="meta")
        return vector


def run_latent_attention(dtype: torch.dtype) -> None:
    for mixer in _MIXERS:
        _run(mixer, dtype)


def _run(mixer: LatentAttention, dtype: torch.dtype) -> None:
    queries = torch.empty(_ROWS, mixer.total_heads, mixer.key_dim, dtype=dtype, device="meta")
    outputs = queries.new_empty(_ROWS, mixer.total_heads, mixer.value_dim)
    kv_up = queries.new_empty(mixer.total_heads, mixer.nope_dim + mixer.value_dim, mixer.latent_dim)
    integers = queries.new_empty(_ROWS, dtype=torch.int32)

    ones = np.ones(_ROWS, np.int32)
    expanded = ExpandedAttention(mixer, queries=queries, outputs=outputs, max_model_len=1 << 17)
    chunk = Segment(first_row=0, num_queries=_ROWS, table_offset=0, first_key=0, num_keys=_ROWS)
    expanded.plan_warm_up(chunk, with_flashinfer=False)

    for pool_dtype, scale in ((dtype, None), (torch.uint8, 2.0)):
        pages = queries.new_empty(_ROWS, 27, 16, mixer.cached_dim, dtype=pool_dtype)[:, 1]
        norm_rope_and_store(
            queries.flatten(1),
            queries.new_empty(_ROWS, mixer.cached_dim),
            positions=integers,
            slots=integers,
            rope_table=queries.new_empty(_ROWS, mixer.rope_dim, dtype=torch.float32),
            latent_dim=mixer.latent_dim,
            eps=INNER_NORM_EPS,
            queries=queries,
            pages=pages,
            scale=scale,
        )
        absorbed = AbsorbedAttention(
            mixer, queries=queries, outputs=outputs, buffer=_MetaBuffer(), max_decodes=_ROWS, fp8_kv=scale is not None
        )
        absorbed.plan(rows=ones, lengths=ones, table_offsets=ones, pad_to=0)
        for form in (absorbed, expanded):
            form.run(kv_up=kv_up, pages=pages, scale=scale, block_tables=integers)
