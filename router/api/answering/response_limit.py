"""Ends a sequence once `response_max_tokens` tokens have followed its reasoning."""

from array import array

from pdserve.common.reasoning import ReasoningTracker, Stage
from pdserve.common.sampling import Logprobs, Reasoning
from pdserve.router.streams.generation import FinishReason, Generation


class LimitedResponse:
    """A `Generation` that drops the tokens beyond the limit, as a stop string does.

    A node could only force a stop token, and then a response that was cut off would look complete to its client.
    """

    def __init__(self, generation: Generation, reasoning: Reasoning, max_tokens: int) -> None:
        self.cached_tokens = generation.cached_tokens
        self.prompt_logprobs = generation.prompt_logprobs
        self._generation = generation
        self._tracker = ReasoningTracker(reasoning, prompt_len=0)
        self._max_tokens = max_tokens
        self._tokens = array("I")
        self._num_returned = 0

    async def read(self) -> tuple[list[int], FinishReason | None]:
        finish_reason = await self._read_more()
        # Tokens that may be the start marker are held back while they would be too many for a response.
        while not finish_reason and self._tracker.stage is Stage.OPENING and len(self._tokens) >= self._max_tokens:
            finish_reason = await self._read_more()
        if self._tracker.stage is not Stage.REASONING:
            end = self._tracker.stage_start + self._max_tokens
            if len(self._tokens) > end or (len(self._tokens) == end and not finish_reason):
                del self._tokens[end:]
                finish_reason = "length"
        tokens = self._tokens[self._num_returned :].tolist()
        self._num_returned = len(self._tokens)
        return tokens, finish_reason

    def take_logprobs(self) -> list[Logprobs]:
        """The last call may also return the logprobs of dropped tokens, which `OutputText` leaves out."""
        return self._generation.take_logprobs()

    def close(self, *, completed: bool = False) -> None:
        self._generation.close(completed=completed)

    async def _read_more(self) -> FinishReason | None:
        tokens, finish_reason = await self._generation.read()
        self.cached_tokens = self._generation.cached_tokens
        self.prompt_logprobs = self._generation.prompt_logprobs
        self._tokens.extend(tokens)
        self._tracker.update(self._tokens)
        return finish_reason
