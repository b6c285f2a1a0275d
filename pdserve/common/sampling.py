"""How a sequence picks its tokens. With these and its tokens, any node continues it to the same text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy
MIN_LOGPROB = -9999.0  # stands for anything lower, since JSON has no infinity

# What a node takes at most. It refuses a sequence that asks for more.
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 4096
MAX_BIAS = 100.0
MAX_PENALTY = 2.0  # of presence and frequency, either way
MIN_REPETITION_PENALTY = 1e-3
MAX_REPETITION_PENALTY = 1e3
MAX_BAD_WORD_TOKENS = 8192  # in all of the words together
MAX_MARKER_TOKENS = 64  # in the start or the end of reasoning
MAX_GRAMMAR_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Sampling:
    """The draw, made after the `Rules` have changed the logits: temperature, then min-p, top-k and top-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0  # above 0
    seed: int = 0  # 0 <= seed < 2**64
    min_p: float = 0.0  # 0 to 1
    logprobs: int | None = None  # if set, each token comes with `Logprobs` that name this many of the likeliest

    def for_choice(self, choice: int) -> "Sampling":
        """Choice 0 keeps the seed. The stride keeps the others apart from the choices of nearby seeds."""
        return replace(self, seed=(self.seed + choice * 0xD1B54A32D192ED03) % 2**64)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Where a model's reasoning lies in its answer. A grammar applies only to what follows it."""

    end: tuple[int, ...]  # not empty
    start: tuple[int, ...] = ()  # the answer reasons only if it begins with these; empty if the prompt has opened it
    max_tokens: int | None = None  # after this many tokens of reasoning, `end` is forced


@dataclass(frozen=True, slots=True)
class Rules:
    """What changes a sequence's logits before the draw. All state that they need follows from its tokens."""

    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once; added before the penalties
    repetition_penalty: float = 1.0  # for tokens of the prompt and the answer
    presence_penalty: float = 0.0  # these two, for tokens of the answer
    frequency_penalty: float = 0.0
    min_tokens: int = 0  # no stop token before the answer has this many, unless a grammar allows nothing else
    bad_words: tuple[tuple[int, ...], ...] = ()  # none is empty, and none appears in the answer
    grammar: str = ""  # for llguidance. It ends with a stop token, so the sequence must have one.
    reasoning: Reasoning | None = None  # matters only with a grammar or a limit of its own


NO_RULES = Rules()


# A router may hold tens of thousands, and a collection that visited them all would pause every stream.
class Logprobs(msgspec.Struct, frozen=True, gc=False):
    """Of one position, by the model's own logits: before rules and temperature. All are finite."""

    logprob: float  # of the token that is there
    rank: int  # 1 + the number of likelier tokens
    top_tokens: Sequence[int]  # the likeliest first
    top_logprobs: Sequence[float]
