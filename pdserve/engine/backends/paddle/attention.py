"""Paged attention from gathers and matrix products."""

import math

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import round_up
from pdserve.engine.backends.paddle.library import from_host, paddle
from pdserve.engine.backends.paddle.pool import Rows
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.step import ScheduledSequence, Step, count_decodes

Indices = NDArray[np.int64]
Tile = tuple[slice, int, Tensor]  # rows of the step, how many keys they see, and a mask for the last of those
softmax = paddle.nn.functional.softmax

_TILE_QUERIES = 64  # keeps a tile's scores in the CPU's cache, and skips most of what the causal mask hides
_GROUP_KEYS = 4096  # the same for the keys that a group of decoding sequences gathers
_MASKED_KEYS = 512  # beyond, it is cheaper to cut out the scores that the causal mask concerns than to mask all
_HIDDEN = -1e4  # added to a score, this makes its weight 0 in any float type


class PagedAttention:
    """One step's view of the pool. Only rows that hold a sequence's own tokens are read, padding included."""

    def __init__(self, step: Step, rows: Rows, config: ModelSpec, block_size: int) -> None:
        self._rows = rows
        self._block_size = block_size
        self._kv_heads = config.num_kv_heads
        self._dim = config.head_dim
        self._group_heads = config.num_heads // config.num_kv_heads
        self._layer_rows = 2 * block_size
        self._head_rows = config.block_shape(block_size)[1] * self._layer_rows

        written = np.concatenate([self._key_rows(item, np.arange(item.start, item.end)) for item in step], axis=1).T
        self._written = from_host(np.stack([written, written + block_size], axis=1).reshape(-1))
        for item in step:
            if item.seal:
                self._wipe_unused_slots(item)

        num_decodes = count_decodes(step)
        groups = _group_by_length(step[:num_decodes])
        self._groups = [self._plan_group(step, members) for members in groups]
        self._chunks = []
        first = num_decodes
        for item in step[num_decodes:]:
            self._chunks.append(self._plan_chunk(item, first))
            first += len(item.tokens)
        # Groups come out by length, and this puts their rows back in the step's order.
        order = np.argsort([index for members in groups for index in members])
        in_order = (order == np.arange(num_decodes)).all()
        self._order = None if in_order else from_host(np.concatenate([order, np.arange(num_decodes, first)]))

    def store(self, kv: Tensor, layer: int) -> None:
        """`kv` is [token, k|v, kv_head, dim], in any shape."""
        kv = kv.reshape([-1, 2, self._kv_heads, self._dim])
        self._rows.store(self._written + layer * self._layer_rows, kv, layer)

    def attend(self, q: Tensor, layer: int) -> Tensor:
        """[token, head, dim] -> [token, head * dim]"""
        q = q * (1 / math.sqrt(self._dim))
        parts = [self._attend_group(q, layer, *group) for group in self._groups]
        for chunk in self._chunks:
            parts += self._attend_chunk(q, layer, *chunk)
        out = parts[0] if len(parts) == 1 else paddle.concat(parts)
        return out if self._order is None else paddle.gather(out, self._order)

    def _key_rows(self, item: ScheduledSequence, positions: Indices) -> Indices:
        """[kv_head, position]: rows of the first layer's keys. Other layers and the values lie at fixed offsets."""
        blocks = np.asarray(item.blocks, np.int64)[positions // self._block_size]
        heads = np.arange(self._kv_heads)[:, None]
        return np.asarray((blocks * self._kv_heads + heads) * self._head_rows + positions % self._block_size)

    def _wipe_unused_slots(self, item: ScheduledSequence) -> None:
        unused = self._key_rows(item, np.arange(item.end, round_up(item.end, self._block_size)))
        self._rows.wipe((unused[..., None] + np.arange(0, self._head_rows, self._block_size)).reshape(-1))

    def _plan_group(self, step: Step, members: list[int]) -> tuple[Tensor | None, Tensor, Tensor | None]:
        ends = np.array([step[index].end for index in members])
        positions = np.arange(ends.max())
        rows = np.stack([self._key_rows(step[index], np.minimum(positions, step[index].end - 1)) for index in members])
        padding = (positions >= ends[:, None])[:, None, None]
        mask = self._mask(padding) if padding.any() else None
        whole_step = members == list(range(len(step)))
        return None if whole_step else from_host(members), from_host(rows.reshape(-1)), mask

    def _plan_chunk(self, item: ScheduledSequence, first: int) -> tuple[Tensor, list[Tile]]:
        tiles = []
        for start in range(item.start, item.end, _TILE_QUERIES):
            end = min(start + _TILE_QUERIES, item.end)
            masked = np.arange(start if end > _MASKED_KEYS else 0, end)
            causal = self._mask(masked > np.arange(start, end)[:, None])
            tiles.append((slice(first + start - item.start, first + end - item.start), end, causal))
        return from_host(self._key_rows(item, np.arange(item.end)).reshape(-1)), tiles

    def _mask(self, hidden: NDArray[np.bool_]) -> Tensor:
        return from_host(hidden * np.float32(_HIDDEN)).astype(self._rows.dtype)

    def _gather(self, rows: Tensor, layer: int, shape: list[int]) -> tuple[Tensor, Tensor]:
        offset = layer * self._layer_rows
        keys, values = self._rows.gather(rows + offset, rows + (offset + self._block_size), layer)
        return keys.reshape(shape), values.reshape(shape)

    def _attend_group(self, q: Tensor, layer: int, members: Tensor | None, rows: Tensor, mask: Tensor | None) -> Tensor:
        q = (q if members is None else paddle.gather(q, members)).reshape(
            [-1, self._kv_heads, self._group_heads, self._dim]
        )
        count = q.shape[0]
        keys, values = self._gather(rows, layer, [count, self._kv_heads, -1, self._dim])
        scores = paddle.matmul(q, keys, transpose_y=True)
        return paddle.matmul(softmax(scores if mask is None else scores.add_(mask)), values).reshape([count, -1])

    def _attend_chunk(self, q: Tensor, layer: int, rows: Tensor, tiles: list[Tile]) -> list[Tensor]:
        keys, values = self._gather(rows, layer, [self._kv_heads, -1, self._dim])
        parts = []
        for queries, end, mask in tiles:
            count, masked = mask.shape
            tile = q[queries].transpose([1, 0, 2]).reshape([self._kv_heads, -1, self._dim])
            scores = paddle.matmul(tile, keys[:, :end], transpose_y=True).reshape([-1, count, end])
            if masked == end:
                scores.add_(mask)
            else:
                scores[:, :, end - masked :] += mask
            out = paddle.matmul(softmax(scores).reshape([self._kv_heads, -1, end]), values[:, :end])
            parts.append(out.reshape([-1, count, self._dim]).transpose([1, 0, 2]).reshape([count, -1]))
        return parts


def _group_by_length(items: Step) -> list[list[int]]:
    """Sequences of similar length are padded to the longest and attended to together."""
    groups: list[list[int]] = []
    for index in sorted(range(len(items)), key=lambda index: -items[index].end):
        longest = items[groups[-1][0]].end if groups else 0
        if groups and longest - items[index].end <= 64 and longest * (len(groups[-1]) + 1) <= _GROUP_KEYS:
            groups[-1].append(index)
        else:
            groups.append([index])
    return [sorted(group) for group in groups]
