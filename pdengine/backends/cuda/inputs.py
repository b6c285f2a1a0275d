"""A step's inputs, packed into one pinned buffer and copied to fixed places on the device, where graphs find them."""

import struct
from itertools import accumulate, chain

import torch

from pdcluster.sampling import MIN_TEMPERATURE, Sampling
from pdengine.backends.cuda.sampler import PARAMETER_FORMAT, PARAMETER_WORDS
from pdengine.backends.sampling import noise_key
from pdengine.model.decoder import Tensor
from pdengine.step import Step, sampled_rows

_GREEDY = bytes(4 * PARAMETER_WORDS)


class Inputs:
    """`host[name]` and `device[name]` are int32 vectors, each longer than any step needs."""

    def __init__(self, max_tokens: int, max_items: int, max_blocks: int, block_size: int, vocab_size: int) -> None:
        self._block_size, self._vocab_size = block_size, vocab_size
        sizes = dict.fromkeys(("tokens", "feeds", "positions", "slots", "sampled"), max(max_tokens, max_items))
        sizes |= dict.fromkeys(("query_offsets", "block_offsets", "last_lens"), max_items + 1)
        sizes |= {"sampling": max_items * PARAMETER_WORDS, "blocks": max_items * max_blocks}
        # Whole multiples of 16 bytes, since Triton compiles again for a pointer that is aligned otherwise.
        padded = [-(-size // 4) * 4 for size in sizes.values()]
        self._host = torch.zeros(sum(padded), dtype=torch.int32, pin_memory=True)
        self._device = torch.zeros(sum(padded), dtype=torch.int32, device="cuda")
        self._blocks_start = sum(padded[:-1])
        self.host: dict[str, Tensor] = dict(zip(sizes, self._host.split(padded), strict=True))
        self.device: dict[str, Tensor] = dict(zip(sizes, self._device.split(padded), strict=True))
        self._arrays = {name: tensor.numpy() for name, tensor in self.host.items()}

    def stage(self, step: Step, padding: int = 0) -> None:
        """`padding` adds rows that fill a graph's batch. They read block 0, write nothing and are never sampled."""
        size = self._block_size
        blocks = [item.blocks for item in step] + [[0]] * padding
        used = self._put("blocks", list(chain.from_iterable(blocks)))
        self._put("block_offsets", [0, *accumulate(map(len, blocks))])
        self._put("query_offsets", [0, *accumulate([len(item.tokens) for item in step] + [1] * padding)])
        self._put("last_lens", [(item.end - 1) % size + 1 for item in step] + [1] * padding)
        self._put("sampled", sampled_rows(step))

        tokens, feeds, positions, slots = (list[int]() for _ in range(4))
        for item in step:
            span = range(item.start, item.end)
            tokens += item.tokens
            feeds += [item.feed] * len(span)
            positions += span
            slots += [item.blocks[position // size] * size + position % size for position in span]
        self._put("tokens", tokens + [0] * padding)
        self._put("feeds", feeds + [-1] * padding)
        self._put("positions", positions + [0] * padding)
        self._put("slots", slots + [-1] * padding)

        rows = b"".join(self._pack(item.sampling, item.end) for item in step if item.sampling)
        self._arrays["sampling"].view("u1").data[: len(rows)] = rows
        end = self._blocks_start + used
        self._device[:end].copy_(self._host[:end], non_blocking=True)

    def _put(self, name: str, values: list[int]) -> int:
        self._arrays[name][: len(values)] = values
        return len(values)

    def _pack(self, sampling: Sampling, position: int) -> bytes:
        if sampling.temperature < MIN_TEMPERATURE:
            return _GREEDY
        top_k = sampling.top_k if sampling.top_k < self._vocab_size else 0
        # The floors keep a tiny value from becoming 0 in FP32, which would mean something else.
        inverse, top_p = max(1 / sampling.temperature, 1e-30), max(sampling.top_p, 1e-30)
        return struct.pack(PARAMETER_FORMAT, inverse, top_p, top_k, sampling.min_p, noise_key(sampling.seed, position))
