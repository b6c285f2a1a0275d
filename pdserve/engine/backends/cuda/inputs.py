"""A step's inputs, packed into one pinned buffer and copied to fixed places on the device, where graphs find them."""

import struct
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div
from pdserve.common.sampling import MIN_TEMPERATURE, Sampling
from pdserve.engine.backends.cuda.decode_attention import PART_WORDS, cut, most_parts
from pdserve.engine.backends.cuda.sampler import PARAMETER_FORMAT, PARAMETER_WORDS
from pdserve.engine.backends.sampling import noise_key
from pdserve.engine.models.config import ModelSpec
from pdserve.engine.models.decoder import Tensor
from pdserve.engine.step import Step, count_decodes, sampled_rows

_GREEDY = bytes(4 * PARAMETER_WORDS)


class Inputs:
    """`host[name]` and `device[name]` are int32 vectors, each longer than any step needs."""

    def __init__(self, config: ModelSpec, max_tokens: int, max_items: int, max_blocks: int, block_size: int) -> None:
        self.max_rows = max_items
        self._block_size = block_size
        self._vocab_size = config.vocab_size
        self._kv_heads = config.num_kv_heads
        sizes = dict.fromkeys(("tokens", "feeds", "positions", "slots", "sampled"), max(max_tokens, max_items))
        sizes |= dict.fromkeys(("query_offsets", "key_offsets", "block_offsets", "last_lens"), max_items + 1)
        sizes |= {"parts": most_parts(max_items, self._kv_heads) * PART_WORDS}
        sizes |= {"sampling": max_items * PARAMETER_WORDS, "blocks": max_items * max_blocks}
        # Whole multiples of 16 bytes, since Triton compiles again for a pointer that is aligned otherwise.
        padded = [ceil_div(size, 4) * 4 for size in sizes.values()]
        self._host = torch.zeros(sum(padded), dtype=torch.int32, pin_memory=True)
        self._device = torch.zeros(sum(padded), dtype=torch.int32, device="cuda")
        self._blocks_start = sum(padded[:-1])
        self.host: dict[str, Tensor] = dict(zip(sizes, self._host.split(padded), strict=True))
        self.device: dict[str, Tensor] = dict(zip(sizes, self._device.split(padded), strict=True))
        self._arrays = {name: tensor.numpy() for name, tensor in self.host.items()}

    def stage(self, step: Step, rows: int = 0, *, as_decodes: bool = False) -> None:
        """Pads the tokens to a graph's number of `rows`. Padding reads and writes no KV, and is never sampled.

        With `as_decodes`, each token of a chunk attends as a decode of its own. That stays causal, since a layer
        writes the KV of all rows before any attends.
        """
        size = self._block_size
        blocks = [item.blocks[: ceil_div(item.end, size)] for item in step]
        ends = [item.end for item in step]
        used = self._put("blocks", list(chain.from_iterable(blocks)))
        self._put("block_offsets", [0, *accumulate(map(len, blocks))])
        self._put("sampled", sampled_rows(step), rows)

        tokens, feeds, positions, slots = (list[int]() for _ in range(4))
        for item, end in zip(step, ends, strict=True):
            span = range(item.start, end)
            tokens += item.tokens
            feeds += [item.feed] + [-1] * (len(span) - 1)
            positions += span
            slots += [item.blocks[position // size] * size + position % size for position in span]
        self._put("tokens", tokens, rows)
        self._put("feeds", feeds, rows, -1)
        self._put("positions", positions, rows)
        self._put("slots", slots, rows, -1)

        counts = [len(item.tokens) for item in step]
        block_offsets = self._arrays["block_offsets"]
        if as_decodes:
            decodes = len(tokens)
            block_offsets = block_offsets[: len(step)].repeat(counts)
        else:
            decodes = count_decodes(step)
            self._put("query_offsets", [0, *accumulate(counts)])
            self._put("key_offsets", [0] * decodes + [0, *accumulate(ends[decodes:])])
            self._put("last_lens", [(end - 1) % size + 1 for end in ends])
        parts = cut(self._arrays["positions"][:decodes] + 1, block_offsets, self._kv_heads).ravel()
        self._put("parts", parts, len(self._arrays["parts"]))

        packed = b"".join(self.pack(item.sampling, at) for item in step if item.sampling for at in item.sampled)
        self._arrays["sampling"].view("u1").data[: len(packed)] = packed
        end = self._blocks_start + used
        self._device[:end].copy_(self._host[:end], non_blocking=True)

    def parts(self, num_decodes: int) -> Tensor:
        """As much of their table as so many decodes can fill."""
        return self.device["parts"][: most_parts(num_decodes, self._kv_heads) * PART_WORDS]

    def plan_decodes(self, blocks: list[list[int]], lengths: list[int]) -> tuple[NDArray[np.int64], ...]:
        """For rows with these blocks and numbers of keys: "blocks", "parts", and the number of each row's last part."""
        offsets = np.array([0, *accumulate(map(len, blocks))], np.int32)
        parts = cut(np.array(lengths, np.int32), offsets, self._kv_heads)
        padding = np.zeros(len(self.parts(len(blocks))) - parts.size, np.int64)
        return np.concatenate(blocks), np.append(parts, padding), np.bincount(parts[:, 0]).cumsum() - 1

    def _put(self, name: str, values: list[int] | NDArray[np.int64], padded: int = 0, filler: int = 0) -> int:
        array = self._arrays[name]
        array[: len(values)] = values
        array[len(values) : padded] = filler
        return len(values)

    def pack(self, sampling: Sampling, position: int) -> bytes:
        """The sampler's parameters for the token at `position`."""
        if sampling.temperature < MIN_TEMPERATURE:
            return _GREEDY
        top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
        # The floors keep a tiny value from becoming 0 in FP32, which would mean something else.
        inverse = max(1 / sampling.temperature, 1e-30)
        top_p = max(sampling.top_p, 1e-30)
        return struct.pack(PARAMETER_FORMAT, inverse, top_p, top_k, sampling.min_p, noise_key(sampling.seed, position))
