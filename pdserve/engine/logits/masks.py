"""Token bitmasks, in which token t is bit t % 32 of word t // 32, and the masks for `bad_words`."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from pdserve.common.arithmetic import ceil_div

Mask = NDArray[np.uint32]


def mask_of(tokens: Collection[int], vocab_size: int) -> Mask:
    mask = np.zeros(ceil_div(vocab_size, 32), np.uint32)
    ids = np.fromiter(tokens, np.uint32, len(tokens))
    np.bitwise_or.at(mask, ids // 32, np.uint32(1) << (ids % 32))
    return mask


def mask_without(tokens: Collection[int], vocab_size: int) -> Mask:
    mask = ~mask_of(tokens, vocab_size)
    bits_past_vocabulary = -vocab_size % 32
    mask[-1] &= 0xFFFFFFFF >> bits_past_vocabulary
    return mask


class BadWords:
    """Rules out each token that would complete one of the words."""

    def __init__(self, words: tuple[tuple[int, ...], ...], vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._last_tokens_by_prefix = defaultdict[tuple[int, ...], list[int]](list)
        for word in words:
            self._last_tokens_by_prefix[word[:-1]].append(word[-1])
        # Words of a single token are ruled out everywhere.
        self._base_mask = mask_without(self._last_tokens_by_prefix.pop((), []), vocab_size)
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens_by_prefix}

    def allowed(self, tokens: list[int], prompt_len: int) -> Mask:
        """Only a word that lies wholly in the output counts, and not one that began in the prompt."""
        output_len = len(tokens) - prompt_len
        banned: list[int] = []
        for length in self._prefix_lengths:
            if length <= output_len:
                banned += self._last_tokens_by_prefix.get(tuple(tokens[-length:]), ())
        if not banned:
            return self._base_mask
        return self._base_mask & ~mask_of(banned, self._vocab_size)
