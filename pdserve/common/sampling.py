"""How a sequence picks its tokens. With these and its tokens, any node continues it to the same text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

MIN_TEMPERATURE = 1e-5  # Below this temperature, sampling is greedy.
MIN_LOGPROB = -9999.0  # This stands for any lower logprob, since JSON has no infinity.

# A node refuses a sequence that goes beyond these limits.
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 4096
MAX_BIAS = 100.0
MAX_PENALTY = 2.0  # The presence and frequency penalties may go this far in either direction.
MIN_REPETITION_PENALTY = 1e-3
MAX_REPETITION_PENALTY = 1e3
MAX_BAD_WORD_TOKENS = 8192  # in all of the words together
MAX_ALLOWED_TOKENS = 1 << 18
MAX_MARKER_TOKENS = 64  # in the start or the end of reasoning
MAX_GRAMMAR_BYTES = 1 << 20

# A large stride keeps one request's choices apart from the choices of requests with nearby seeds.
_CHOICE_SEED_STRIDE = 0xD1B54A32D192ED03


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a token is drawn once the `Rules` have changed the logits: temperature, then min-p, top-k and top-p."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0  # 0 < top_p <= 1
    seed: int = 0  # 0 <= seed < 2**64
    min_p: float = 0.0  # 0 <= min_p <= 1
    logprobs: int | None = None  # If this is set, each token comes with `Logprobs` that name this many top tokens.

    def for_choice(self, choice: int) -> "Sampling":
        """Gives each of a prompt's choices a seed of its own. Choice 0 keeps the request's seed."""
        return replace(self, seed=(self.seed + choice * _CHOICE_SEED_STRIDE) % 2**64)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Where a model's reasoning lies in its answer. A grammar applies only to what follows the reasoning."""

    end: tuple[int, ...]  # The tokens that end the reasoning. There is at least one.
    # The answer has reasoning only if it begins with these tokens. There are none if the prompt has opened it.
    start: tuple[int, ...] = ()
    max_tokens: int | None = None  # After this many tokens of reasoning, `end` is forced.


@dataclass(frozen=True, slots=True)
class Rules:
    """What changes a sequence's logits before sampling. All state that the rules need follows from its tokens."""

    logit_bias: tuple[tuple[int, float], ...] = ()  # A token has at most one bias, which is added before the penalties.
    repetition_penalty: float = 1.0  # This applies to the tokens of the prompt and of the answer.
    # These two apply only to the tokens of the answer.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # No stop token comes before the answer has this many tokens, unless a grammar allows nothing else.
    min_tokens: int = 0
    bad_words: tuple[tuple[int, ...], ...] = ()  # The answer has none of these token sequences. None of them is empty.
    grammar: str = ""  # An llguidance grammar. It ends with a stop token, so the sequence must have one.
    reasoning: Reasoning | None = None  # This matters only with a grammar, or with its own `max_tokens`.
    # If there are any, the answer has only these tokens, a forced end of reasoning, and a grammar's stop token.
    allowed_tokens: tuple[int, ...] = ()


NO_RULES = Rules()


# A router may hold tens of thousands, and a collection that visited them all would pause every stream.
class Logprobs(msgspec.Struct, frozen=True, gc=False):
    """The logprobs at one position, from the model's own logits before rules and temperature. All are finite."""

    logprob: float  # the logprob of the token at that position
    rank: int  # 1 + the number of likelier tokens
    top_tokens: Sequence[int]  # the likeliest first
    top_logprobs: Sequence[float]
