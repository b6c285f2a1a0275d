"""Paged attention from gathers and matrix multiplications."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import round_up
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.pool import KVRows, KVScales
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import ScheduledSequence, Step, count_decodes

Indices = NDArray[np.int64]

# A tile of this many queries keeps its scores in the CPU's cache, and skips most of what the causal mask hides.
_TILE_QUERIES = 64
# A bucket of decodes gathers at most this many keys, so that they stay in the cache too.
_MAX_BUCKET_KEYS = 4096
_MAX_BUCKET_PADDING = 64
# With more keys than this, it is cheaper to slice out the scores that the causal mask concerns than to mask them all.
_MAX_FULLY_MASKED_KEYS = 512
_MASKED = -1e4  # Added to a score, this makes its weight 0 in any float type.


@dataclass(frozen=True, slots=True)
class PoolLayout:
    """The pool is a matrix with a row of `head_dim` values for each block, KV head, layer, k|v and token."""

    num_kv_heads: int
    num_layers: int
    block_size: int
    head_dim: int

    @property
    def rows_per_page(self) -> int:
        return 2 * self.block_size

    @property
    def rows_per_head(self) -> int:
        return self.num_layers * self.rows_per_page


@dataclass(frozen=True, slots=True)
class LayerPage:
    index: int  # The layer's place among those that a block holds.
    scales: KVScales


@dataclass(frozen=True, slots=True)
class _Bucket:
    """Decodes of similar length, which are padded to the longest and attended to together."""

    members: Tensor | None  # Their rows among the step's tokens, or None if they are the whole step.
    key_rows: Tensor
    padding_mask: Tensor | None


@dataclass(frozen=True, slots=True)
class _Tile:
    queries: slice  # Rows among the step's tokens.
    num_keys: int
    causal_mask: Tensor  # [query, key], for the last of the keys.


@dataclass(frozen=True, slots=True)
class _Chunk:
    key_rows: Tensor
    tiles: list[_Tile]


class PagedAttention:
    """The plan of one step. It reads only rows of the pool that hold a sequence's own tokens, even as padding."""

    def __init__(self, step: Step, rows: KVRows, layout: PoolLayout) -> None:
        self._rows = rows
        self._layout = layout

        written_keys = np.concatenate([self._key_rows(item, np.arange(item.start, item.end)) for item in step], axis=1)
        written = np.stack([written_keys.T, written_keys.T + layout.block_size], axis=1)  # [token, k|v, kv_head]
        self._written_rows = from_host(written.reshape(-1))

        num_decodes = count_decodes(step)
        buckets = _bucket_by_length(step[:num_decodes])
        self._buckets = [self._plan_bucket(step, members) for members in buckets]
        self._chunks = []
        num_tokens = num_decodes
        for item in step[num_decodes:]:
            self._chunks.append(self._plan_chunk(item, first_row=num_tokens))
            num_tokens += len(item.tokens)

        # The decodes' results come out bucket by bucket, and have to be put back in the step's order.
        order = np.argsort([index for members in buckets for index in members])
        self._restoring_order = None
        if (order != np.arange(num_decodes)).any():
            self._restoring_order = from_host(np.concatenate([order, np.arange(num_decodes, num_tokens)]))

    def wipe_unused_slots(self, item: ScheduledSequence) -> None:
        block_size = self._layout.block_size
        first_layer_keys = self._key_rows(item, np.arange(item.end, round_up(item.end, block_size)))
        offsets_of_all_keys_and_values = np.arange(0, self._layout.rows_per_head, block_size)
        self._rows.wipe((first_layer_keys[..., None] + offsets_of_all_keys_and_values).reshape(-1))

    def store(self, kv: Tensor, page: LayerPage) -> None:
        """`kv` has its values in the order [token, k|v, kv_head, dim], in any shape."""
        kv = kv.reshape([-1, 2, self._layout.num_kv_heads, self._layout.head_dim])
        self._rows.store(self._written_rows + page.index * self._layout.rows_per_page, kv, page.scales)

    def attend(self, q: Tensor, page: LayerPage) -> Tensor:
        """Turns [token, head, dim] into [token, head * dim]."""
        q = q * (1 / math.sqrt(self._layout.head_dim))
        outputs = [self._attend_bucket(q, page, bucket) for bucket in self._buckets]
        for chunk in self._chunks:
            outputs += self._attend_chunk(q, page, chunk)
        joined = outputs[0] if len(outputs) == 1 else paddle.concat(outputs)
        return joined if self._restoring_order is None else paddle.gather(joined, self._restoring_order)

    def _key_rows(self, item: ScheduledSequence, positions: Indices) -> Indices:
        """Returns the rows of the first layer's keys, as [kv_head, position]. All other rows lie at fixed offsets."""
        layout = self._layout
        blocks = np.asarray(item.blocks, np.int64)[positions // layout.block_size]
        heads = np.arange(layout.num_kv_heads)[:, None]
        return np.asarray((blocks * layout.num_kv_heads + heads) * layout.rows_per_head + positions % layout.block_size)

    def _plan_bucket(self, step: Step, members: list[int]) -> _Bucket:
        items = [step[index] for index in members]
        lengths = np.array([item.end for item in items])
        positions = np.arange(lengths.max())
        key_rows = np.stack([self._key_rows(item, np.minimum(positions, item.end - 1)) for item in items])
        is_padding = (positions >= lengths[:, None])[:, None, None]
        return _Bucket(
            members=None if len(members) == len(step) else from_host(members),
            key_rows=from_host(key_rows.reshape(-1)),
            padding_mask=self._mask(is_padding) if is_padding.any() else None,
        )

    def _plan_chunk(self, item: ScheduledSequence, *, first_row: int) -> _Chunk:
        tiles = []
        for start in range(item.start, item.end, _TILE_QUERIES):
            end = min(start + _TILE_QUERIES, item.end)
            masked_keys = np.arange(start if end > _MAX_FULLY_MASKED_KEYS else 0, end)
            is_future = masked_keys > np.arange(start, end)[:, None]
            queries = slice(first_row + start - item.start, first_row + end - item.start)
            tiles.append(_Tile(queries=queries, num_keys=end, causal_mask=self._mask(is_future)))
        return _Chunk(key_rows=from_host(self._key_rows(item, np.arange(item.end)).reshape(-1)), tiles=tiles)

    def _mask(self, is_hidden: NDArray[np.bool_]) -> Tensor:
        return from_host(is_hidden * np.float32(_MASKED)).astype(self._rows.dtype)

    def _gather(self, key_rows: Tensor, page: LayerPage, shape: list[int]) -> tuple[Tensor, Tensor]:
        key_offset = page.index * self._layout.rows_per_page
        value_offset = key_offset + self._layout.block_size
        keys, values = self._rows.gather(key_rows + key_offset, key_rows + value_offset, page.scales)
        return keys.reshape(shape), values.reshape(shape)

    def _attend_bucket(self, q: Tensor, page: LayerPage, bucket: _Bucket) -> Tensor:
        if bucket.members is not None:
            q = paddle.gather(q, bucket.members)
        num_decodes = q.shape[0]
        by_kv_head = [num_decodes, self._layout.num_kv_heads, -1, self._layout.head_dim]
        keys, values = self._gather(bucket.key_rows, page, by_kv_head)
        scores = paddle.matmul(q.reshape(by_kv_head), keys, transpose_y=True)
        if bucket.padding_mask is not None:
            scores.add_(bucket.padding_mask)
        return paddle.matmul(paddle.nn.functional.softmax(scores), values).reshape([num_decodes, -1])

    def _attend_chunk(self, q: Tensor, page: LayerPage, chunk: _Chunk) -> list[Tensor]:
        num_kv_heads = self._layout.num_kv_heads
        head_dim = self._layout.head_dim
        keys, values = self._gather(chunk.key_rows, page, [num_kv_heads, -1, head_dim])
        outputs = []
        for tile in chunk.tiles:
            num_keys = tile.num_keys
            num_queries, num_masked_keys = tile.causal_mask.shape
            queries = q[tile.queries].transpose([1, 0, 2]).reshape([num_kv_heads, -1, head_dim])
            scores = paddle.matmul(queries, keys[:, :num_keys], transpose_y=True).reshape([-1, num_queries, num_keys])
            if num_masked_keys == num_keys:
                scores.add_(tile.causal_mask)
            else:
                scores[:, :, num_keys - num_masked_keys :] += tile.causal_mask
            weights = paddle.nn.functional.softmax(scores).reshape([num_kv_heads, -1, num_keys])
            by_head = paddle.matmul(weights, values[:, :num_keys]).reshape([-1, num_queries, head_dim])
            outputs.append(by_head.transpose([1, 0, 2]).reshape([num_queries, -1]))
        return outputs


def _bucket_by_length(decodes: Step) -> list[list[int]]:
    """Returns the indices of each bucket's decodes, in ascending order."""
    buckets: list[list[int]] = []
    for index in sorted(range(len(decodes)), key=lambda index: -decodes[index].end):
        if buckets and _fits(decodes[index].end, longest=decodes[buckets[-1][0]].end, size=len(buckets[-1])):
            buckets[-1].append(index)
        else:
            buckets.append([index])
    return [sorted(bucket) for bucket in buckets]


def _fits(length: int, *, longest: int, size: int) -> bool:
    return longest - length <= _MAX_BUCKET_PADDING and longest * (size + 1) <= _MAX_BUCKET_KEYS
