"""One choice of a response: a running sequence, read as text."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pdserve.router.api.answering.media_prompt import PromptMedia
from pdserve.router.streams.generation import FinishReason, Generation
from pdserve.router.streams.score_table import ScoreTable
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.output_text import OutputText


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    # The next three are among the prompt tokens.
    cached_tokens: int
    image_tokens: int
    video_tokens: int
    reasoning_tokens: int  # These are among the completion tokens.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @classmethod
    def of(cls, choices: Sequence["Choice"]) -> Self:
        # A prompt counts once, however many choices it has.
        prompts = {choice.prompt.index: choice.prompt for choice in choices}.values()
        return cls(
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            completion_tokens=sum(choice.output.num_tokens for choice in choices),
            cached_tokens=sum(prompt.first_generation.cached_tokens for prompt in prompts),
            image_tokens=sum(prompt.media.count_tokens("image") for prompt in prompts),
            video_tokens=sum(prompt.media.count_tokens("video") for prompt in prompts),
            reasoning_tokens=sum(choice.output.num_reasoning_tokens for choice in choices),
        )


@dataclass(frozen=True, slots=True)
class SharedPrompt:
    """One prompt of a request, which its `n` choices share."""

    index: int
    tokens: Sequence[int]
    media: PromptMedia
    first_generation: Generation  # The sequence of the first choice, which computes the prompt.
    logprobs_ready: asyncio.Event | None  # None unless the prompt's logprobs were requested.

    @property
    def logprobs(self) -> ScoreTable:
        return self.first_generation.prompt_logprobs


@dataclass(slots=True)
class Choice:
    index: int
    prompt: SharedPrompt
    generation: Generation
    output: OutputText
    has_logprobs: bool
    finished: bool = False

    async def read_tokens(self) -> tuple[list[int], FinishReason | None]:
        """Waits for new tokens. When it returns, the prompt's logprobs are complete.

        Those logprobs come from the first choice, so the choices of one prompt must be read concurrently.
        """
        logprobs_ready = self.prompt.logprobs_ready
        if logprobs_ready and self.generation is not self.prompt.first_generation:
            await logprobs_ready.wait()
        result = await self.generation.read()
        if logprobs_ready:
            logprobs_ready.set()
        return result

    def to_delta(self, tokens: list[int], finish_reason: FinishReason | None) -> Delta:
        """Turns the result of `read_tokens` into text. Call it once for each result."""
        logprobs = self.generation.take_logprobs() if self.has_logprobs else ()
        delta = self.output.add(tokens, finish_reason, logprobs)
        if delta.finish_reason is not None:
            self.finished = True
            # After a stop string the node is still generating. Stopping it must not wait for the client or for the
            # other choices.
            self.generation.close(completed=True)
        return delta
