"""The prompts on which the real SmolLM2 is compared with transformers."""

import random

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 64, 100, 255, 257, 512, 513, 1000, 2000]
NEW_TOKENS = 16

_WHO = ["The ferryman", "A young baker", "My neighbour", "The night nurse", "An old surveyor", "Her cousin"]
_DID = ["mended", "painted", "counted", "carried", "described", "forgot about", "measured", "sold"]
_WHAT = ["the green gate", "a box of letters", "three bicycles", "the harbour lamp", "a map of the valley"]
_WHEN = ["before dawn.", "after the storm.", "on market day.", "while it rained.", "and went home.\n"]


def make_prompts(tokenizer):
    """Each starts with a token of its own, so that no two share a block."""
    prompts = []
    for index, length in enumerate(LENGTHS):
        pick = random.Random(length)
        words = (part[int(pick.random() * len(part))] for _ in range(length) for part in (_WHO, _DID, _WHAT, _WHEN))
        prompts.append(tokenizer.encode(f"{chr(ord('A') + index)}) " + " ".join(words)).ids[:length])
    return prompts
