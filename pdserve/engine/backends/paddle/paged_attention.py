"""Paged attention from gathers and matrix multiplications."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import round_up
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.pool import KVRows, KVScales
from pdserve.engine.cache.groups import PagePlace
from pdserve.engine.layers.ops import Tensor
from pdserve.engine.step import ScheduledSequence, Step, count_decodes

Indices = NDArray[np.int64]
# Rows of the pool for the layers in the first slot of each of a page's blocks. Other slots lie at fixed offsets.
_RowsByBlock = list[Tensor]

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
    window: int | None  # With a window, the layers' pages are those of `ScheduledSequence.window_blocks`.
    blocks_per_page: int

    def first_key(self, position: int) -> int:
        """Returns the position of the earliest key that the query at `position` attends to."""
        return max(0, position - self.window + 1) if self.window else 0

    @property
    def rows_per_page(self) -> int:
        return 2 * self.block_size

    @property
    def rows_per_head(self) -> int:
        return self.num_layers * self.rows_per_page


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    place: PagePlace
    scales: KVScales
    sinks: Tensor | None  # [head]


@dataclass(frozen=True, slots=True)
class _Bucket:
    """Decodes of similar length, which are padded to the longest and attended to together."""

    members: Tensor | None  # Their rows among the step's tokens, or None if they are the whole step.
    key_rows: _RowsByBlock
    padding_mask: Tensor | None


@dataclass(frozen=True, slots=True)
class _Tile:
    queries: slice  # Rows among the step's tokens.
    keys: slice  # Among the chunk's keys.
    mask: Tensor  # [query, key], for the last of the keys.


@dataclass(frozen=True, slots=True)
class _Chunk:
    key_rows: _RowsByBlock
    tiles: list[_Tile]


class PagedAttention:
    """The plan of one step. It reads only rows of the pool that hold a sequence's own tokens, even as padding."""

    def __init__(self, step: Step, rows: KVRows, layout: PoolLayout) -> None:
        self._rows = rows
        self._layout = layout

        written_keys = np.concatenate([self._key_rows(item, np.arange(item.start, item.end)) for item in step], axis=2)
        by_token = written_keys.transpose(0, 2, 1)
        # Each block's rows are in the order [token, k|v, kv_head].
        self._written_rows = _by_block(np.stack([by_token, by_token + layout.block_size], axis=2))

        num_decodes = count_decodes(step)
        buckets = _bucket_by_length([item.end - layout.first_key(item.start) for item in step[:num_decodes]])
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

    def store(self, kv: Tensor, layer: AttentionLayer) -> None:
        """`kv` has its values in the order [token, k|v, kv_head, dim], in any shape."""
        kv = kv.reshape([-1, 2, self._layout.num_kv_heads, self._layout.head_dim])
        self._rows.store(self._rows_of(self._written_rows, layer), kv, layer.scales)

    def attend(self, q: Tensor, layer: AttentionLayer) -> Tensor:
        """Turns [token, head, dim] into [token, head * dim]. `q` has been multiplied by the softmax scale."""
        outputs = [self._attend_bucket(q, layer, bucket) for bucket in self._buckets]
        for chunk in self._chunks:
            outputs += self._attend_chunk(q, layer, chunk)
        joined = outputs[0] if len(outputs) == 1 else paddle.concat(outputs)
        return joined if self._restoring_order is None else paddle.gather(joined, self._restoring_order)

    def _key_rows(self, item: ScheduledSequence, positions: Indices) -> Indices:
        """Returns the rows of the keys in the blocks' first slots, as [block of the page, kv_head, position]."""
        layout = self._layout
        table = np.asarray(item.window_blocks if layout.window else item.blocks, np.int64)
        blocks_of_page = np.arange(layout.blocks_per_page)[:, None, None]
        blocks = table[positions // layout.block_size * layout.blocks_per_page + blocks_of_page]
        heads = np.arange(layout.num_kv_heads)[:, None]
        return np.asarray((blocks * layout.num_kv_heads + heads) * layout.rows_per_head + positions % layout.block_size)

    def _plan_bucket(self, step: Step, members: list[int]) -> _Bucket:
        items = [step[index] for index in members]
        first_keys = np.array([self._layout.first_key(item.start) for item in items])[:, None]
        last_keys = np.array([item.start for item in items])[:, None]
        positions = first_keys + np.arange((last_keys - first_keys).max() + 1)  # [decode, key]
        own_positions = np.minimum(positions, last_keys)
        key_rows = [self._key_rows(item, own) for item, own in zip(items, own_positions, strict=True)]
        is_padding = (positions > last_keys)[:, None, None]
        return _Bucket(
            members=None if len(members) == len(step) else from_host(members),
            key_rows=_by_block(np.stack(key_rows, axis=1)),
            padding_mask=self._mask(is_padding) if is_padding.any() else None,
        )

    def _plan_chunk(self, item: ScheduledSequence, *, first_row: int) -> _Chunk:
        layout = self._layout
        first_key = layout.first_key(item.start)
        tiles = []
        for start in range(item.start, item.end, _TILE_QUERIES):
            end = min(start + _TILE_QUERIES, item.end)
            is_cut_by_window = layout.first_key(end - 1) > 0
            masks_all_keys = is_cut_by_window or end <= _MAX_FULLY_MASKED_KEYS
            masked_keys = np.arange(layout.first_key(start) if masks_all_keys else start, end)
            distances = np.arange(start, end)[:, None] - masked_keys
            is_hidden = (distances < 0) | (distances >= (layout.window or end))
            keys = slice(layout.first_key(start) - first_key, end - first_key)
            queries = slice(first_row + start - item.start, first_row + end - item.start)
            tiles.append(_Tile(queries=queries, keys=keys, mask=self._mask(is_hidden)))
        return _Chunk(key_rows=_by_block(self._key_rows(item, np.arange(first_key, item.end))), tiles=tiles)

    def _mask(self, is_hidden: NDArray[np.bool_]) -> Tensor:
        return from_host(is_hidden * np.float32(_MASKED)).astype(self._rows.dtype)

    def _rows_of(self, rows: _RowsByBlock, layer: AttentionLayer) -> Tensor:
        return rows[layer.place.block] + layer.place.slot * self._layout.rows_per_page

    def _gather(self, rows: _RowsByBlock, layer: AttentionLayer, shape: list[int]) -> tuple[Tensor, Tensor]:
        key_rows = self._rows_of(rows, layer)
        key_scale, value_scale = layer.scales
        keys = self._rows.gather(key_rows, key_scale)
        values = self._rows.gather(key_rows + self._layout.block_size, value_scale)
        return keys.reshape(shape), values.reshape(shape)

    def _attend_bucket(self, q: Tensor, layer: AttentionLayer, bucket: _Bucket) -> Tensor:
        if bucket.members is not None:
            q = paddle.gather(q, bucket.members)
        num_decodes = q.shape[0]
        by_kv_head = [num_decodes, self._layout.num_kv_heads, -1, self._layout.head_dim]
        keys, values = self._gather(bucket.key_rows, layer, by_kv_head)
        scores = paddle.matmul(q.reshape(by_kv_head), keys, transpose_y=True)
        if bucket.padding_mask is not None:
            scores.add_(bucket.padding_mask)
        weights = _softmax(scores, layer.sinks, sinks_shape=[1, self._layout.num_kv_heads, -1, 1])
        return paddle.matmul(weights, values).reshape([num_decodes, -1])

    def _attend_chunk(self, q: Tensor, layer: AttentionLayer, chunk: _Chunk) -> list[Tensor]:
        num_kv_heads = self._layout.num_kv_heads
        head_dim = self._layout.head_dim
        keys, values = self._gather(chunk.key_rows, layer, [num_kv_heads, -1, head_dim])
        outputs = []
        for tile in chunk.tiles:
            num_keys = tile.keys.stop - tile.keys.start
            num_queries, num_masked_keys = tile.mask.shape
            queries = q[tile.queries].transpose([1, 0, 2]).reshape([num_kv_heads, -1, head_dim])
            scores = paddle.matmul(queries, keys[:, tile.keys], transpose_y=True).reshape([-1, num_queries, num_keys])
            if num_masked_keys == num_keys:
                scores.add_(tile.mask)
            else:
                scores[:, :, num_keys - num_masked_keys :] += tile.mask
            weights = _softmax(scores, layer.sinks, sinks_shape=[-1, 1, 1]).reshape([num_kv_heads, -1, num_keys])
            by_head = paddle.matmul(weights, values[:, tile.keys]).reshape([-1, num_queries, head_dim])
            outputs.append(by_head.transpose([1, 0, 2]).reshape([num_queries, -1]))
        return outputs


def _by_block(rows: Indices) -> _RowsByBlock:
    return [from_host(of_block.reshape(-1)) for of_block in rows]


def _softmax(scores: Tensor, sinks: Tensor | None, *, sinks_shape: list[int]) -> Tensor:
    """`sinks_shape` lines the sinks up with the heads of `scores`."""
    if sinks is None:
        return paddle.nn.functional.softmax(scores)
    sink_scores = sinks.reshape(sinks_shape).expand([*scores.shape[:-1], 1])
    return paddle.nn.functional.softmax(paddle.concat([scores, sink_scores], axis=-1))[..., :-1]


def _bucket_by_length(lengths: list[int]) -> list[list[int]]:
    """Takes each decode's number of keys, and returns the indices of each bucket's decodes, in ascending order."""
    buckets: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if buckets and _fits(lengths[index], longest=lengths[buckets[-1][0]], size=len(buckets[-1])):
            buckets[-1].append(index)
        else:
            buckets.append([index])
    return [sorted(bucket) for bucket in buckets]


def _fits(length: int, *, longest: int, size: int) -> bool:
    return longest - length <= _MAX_BUCKET_PADDING and longest * (size + 1) <= _MAX_BUCKET_KEYS
