"""Sets of tokens, a bit for each."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div

Mask = NDArray[np.uint32]


def mask_of(tokens: Collection[int], vocab_size: int) -> Mask:
    mask = np.zeros(ceil_div(vocab_size, 32), np.uint32)
    ids = np.fromiter(tokens, np.uint32, len(tokens))
    np.bitwise_or.at(mask, ids // 32, np.uint32(1) << ids % 32)
    return mask


def mask_without(tokens: Collection[int], vocab_size: int) -> Mask:
    mask = ~mask_of(tokens, vocab_size)
    mask[-1] &= 0xFFFFFFFF >> -vocab_size % 32
    return mask


class BadWords:
    """Rules out each token that would complete one of the words."""

    def __init__(self, words: tuple[tuple[int, ...], ...], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._endings = defaultdict[tuple[int, ...], list[int]](list)  # by what comes before
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self._usual = mask_without(self._endings.pop((), []), vocab_size)
        self._lengths = {len(beginning) for beginning in self._endings}

    def allowed(self, tokens: list[int], prompt_len: int) -> Mask:
        tails = (tuple(tokens[-length:]) for length in self._lengths if length <= len(tokens) - prompt_len)
        banned = [token for tail in tails for token in self._endings.get(tail, ())]
        return self._usual & ~mask_of(banned, self._vocab_size) if banned else self._usual
