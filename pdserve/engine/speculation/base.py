"""What a method of speculative decoding provides: its settings, and a drafter for each sequence."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import msgspec

from pdserve.common.errors import UserError

DraftCount = Annotated[int, msgspec.Meta(ge=1, le=16)]


def refusal(reason: str) -> UserError:
    return UserError(f"--speculative-config: {reason}")


class Guess(NamedTuple):
    tokens: list[int]
    # A small number for each token. The scheduler learns how often each grade is right, given the tokens before it.
    grades: list[int]


NO_GUESS = Guess([], [])


class Drafter(ABC):
    """Guesses one sequence's next tokens. A wrong guess costs only time."""

    @abstractmethod
    def guess(self, tokens: list[int], count: int) -> Guess:
        """Returns at most `count` tokens to follow `tokens`, which only grow from call to call."""

    def take(self, position: int, proposal: list[int]) -> None:  # noqa: B027
        """Takes the tokens that the model's proposer expects from `position` on, if the method is `in_model`."""


class Speculation(msgspec.Struct, tag_field="method", forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The keys of `--speculative-config`. Each method is a subclass, whose tag is its name."""

    aliases: ClassVar[tuple[str, ...]] = ()
    # Whether the model's proposer makes the drafts. Its KV depends on the token after each position.
    in_model: ClassVar[bool] = False

    num_speculative_tokens: DraftCount | None = None
    # With more sequences decoding, guessing for each of them takes the host too much of a step.
    disable_by_batch_size: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 128

    @property
    def method(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    @abstractmethod
    def tokens(self) -> int:
        """The most drafts that one sequence has in a step."""

    @abstractmethod
    def drafter(self) -> Drafter:
        """Returns a new drafter, for one sequence."""

    def _either(self, key: str, synonym: str) -> int | None:
        """Returns a value for which vLLM and FastDeploy have different keys."""
        value: int | None = getattr(self, key)
        other: int | None = getattr(self, synonym)
        if value and other and value != other:
            raise ValueError(f"{key} and {synonym} mean the same here, and must not differ")
        return value or other
