"""How a sequence picks its tokens. With these and its tokens, any node continues it to the same text."""

from dataclasses import dataclass, replace

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0  # 0 <= seed < 2**64

    def for_choice(self, choice: int) -> "Sampling":
        """Choice 0 keeps the seed. The stride keeps the others apart from the choices of nearby seeds."""
        return replace(self, seed=(self.seed + choice * 0xD1B54A32D192ED03) % 2**64)
