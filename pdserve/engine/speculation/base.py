"""What a method of drafting provides: its settings, and a drafter for each sequence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from pdserve.engine.speculation.keys import Keys

MAX_TOKENS = 16


class Guess(NamedTuple):
    tokens: list[int]
    # A small number for each token. The scheduler learns how often each grade is right, given the tokens before it.
    grades: list[int]


NO_GUESS = Guess([], [])


class Drafter(ABC):
    """One sequence's. A wrong guess costs only time."""

    @abstractmethod
    def guess(self, tokens: list[int], count: int) -> Guess:
        """At most `count` tokens to follow `tokens`, which only grow from call to call."""

    def take(self, position: int, proposed: list[int]) -> None:  # noqa: B027
        """What the model's own layers expect from `position` on, if the method is `in_model`."""


@dataclass(frozen=True)
class Speculation(ABC):
    method: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    # Steps propose its drafts, graded by their depth, from KV that depends on the token after each position.
    in_model: ClassVar[bool] = False

    tokens: int  # the most drafts of a sequence in a step
    max_batch: int  # with more sequences decoding, none has drafts

    @classmethod
    @abstractmethod
    def read(cls, keys: Keys, max_batch: int) -> Self:
        """Takes the keys that it knows."""

    @abstractmethod
    def drafter(self) -> Drafter: ...
