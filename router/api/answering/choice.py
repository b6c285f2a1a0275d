"""One choice of a response: a running sequence, read as text."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pdserve.router.streams.generation import FinishReason, Generation
from pdserve.router.streams.score_table import ScoreTable
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.output_text import OutputText


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt's
    reasoning_tokens: int  # of the completion's

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @classmethod
    def of(cls, choices: Sequence["Choice"]) -> Self:
        prompts = {choice.prompt.index: choice.prompt for choice in choices}.values()  # Each counts once.
        return cls(
            sum(len(prompt.tokens) for prompt in prompts),
            sum(choice.output.num_tokens for choice in choices),
            sum(prompt.first.cached_tokens for prompt in prompts),
            sum(choice.output.num_reasoning_tokens for choice in choices),
        )


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the choices of one prompt share."""

    index: int
    tokens: Sequence[int]
    first: Generation  # the one that computes the prompt
    scored: asyncio.Event | None  # None unless its logprobs were asked for

    @property
    def logprobs(self) -> ScoreTable:
        return self.first.prompt_logprobs


@dataclass(slots=True)
class Choice:
    index: int
    prompt: Prompt
    generation: Generation
    output: OutputText
    has_logprobs: bool
    finished: bool = False

    async def wait(self) -> tuple[list[int], FinishReason | None]:
        """The prompt's logprobs are complete once this has returned, so its choices must be read side by side."""
        scored = self.prompt.scored
        if scored and self.generation is not self.prompt.first:
            await scored.wait()
        result = await self.generation.read()
        if scored:
            scored.set()
        return result

    def take(self, tokens: list[int], finish_reason: FinishReason | None) -> Delta:
        """Turns what `wait` returned into text."""
        delta = self.output.add(tokens, finish_reason, self.generation.take_logprobs() if self.has_logprobs else ())
        if delta.finish_reason is not None:
            self.finished = True
            # After a stop string the node is still going, and must not wait for the client or the other choices.
            self.generation.close(completed=True)
        return delta
