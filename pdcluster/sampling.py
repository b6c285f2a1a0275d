"""How a sequence picks its tokens. With these and its tokens, any node continues it to the same text."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0  # 0 <= seed < 2**64
