"""One choice of a response: a running sequence, read as text."""

from dataclasses import dataclass

from router.generation import Generation
from router.text.output import Delta, OutputText


@dataclass(slots=True)
class Choice:
    index: int
    prompt: list[int]
    generation: Generation
    output: OutputText
    completion_tokens: int = 0
    finished: bool = False

    async def read(self) -> Delta:
        delta = self.output.add(*await self.generation.read())
        self.completion_tokens += len(delta.token_ids)
        if delta.finish_reason is not None:
            self.finished = True
            # After a stop string the node is still going, and must not wait for the client or the other choices.
            self.generation.close(completed=True)
        return delta

    async def read_all(self) -> Delta:
        deltas = []
        while not self.finished:
            deltas.append(await self.read())
        return Delta.join(deltas)
