"""Lays out the answer to /v1/completions."""

from collections.abc import Iterable, Sequence

from msgspec import UnsetType

from pdserve.router.api.answering.answer import Answer
from pdserve.router.api.answering.choice import Choice
from pdserve.router.api.parsing.schema import CompletionRequest
from pdserve.router.api.protocols.openai import schema
from pdserve.router.api.protocols.openai.layout import Layout
from pdserve.router.api.sending.lazy_json import lazy_array
from pdserve.router.text.output.delta import Delta
from pdserve.router.text.output.detokenizer import decode_prompt
from pdserve.router.text.threads import run_off_loop

# Decoding one token of a prompt takes about as long as tokenizing this many bytes.
_WORK_BYTES_PER_ECHOED_TOKEN = 4


class CompletionLayout(Layout[CompletionRequest]):
    def __init__(self, request: CompletionRequest, answer: Answer, response_id: str) -> None:
        super().__init__(request, answer, response_id)
        # With `echo`, this has each prompt's text and the offsets of its tokens, by the prompt's index.
        self._echoes: dict[int, tuple[str, Sequence[int]]] = {}

    async def prepare(self) -> None:
        if self._request.echo:
            await run_off_loop(self._decode_prompts, self.answer.usage.prompt_tokens * _WORK_BYTES_PER_ECHOED_TOKEN)

    def whole(self, outputs: Iterable[Delta]) -> schema.Completion:
        choices = self.answer.choices
        pairs = zip(choices, outputs, strict=True)
        entries = lazy_array(self._entry(choice, output, first=True) for choice, output in pairs)
        return self._completion(entries, self._usage(choices))

    def chunk(self, choice: Choice, delta: Delta, *, first: bool) -> schema.Completion:
        return self._completion([self._entry(choice, delta, first=first)], self._chunk_usage(choice))

    def usage_chunk(self) -> schema.Completion:
        return self._completion([], self._usage(self.answer.choices))

    def _completion(
        self, entries: list[schema.CompletionChoice], usage: schema.TokenUsage | UnsetType | None
    ) -> schema.Completion:
        return schema.Completion(
            id=self._id,
            object="text_completion",
            created=self._created,
            model=self._model_name,
            choices=entries,
            usage=usage,
        )

    def _entry(self, choice: Choice, delta: Delta, *, first: bool) -> schema.CompletionChoice:
        request = self._request
        entry = schema.CompletionChoice(
            index=choice.index,
            text=delta.text,
            logprobs=None,
            finish_reason=delta.finish_reason,
            stop_reason=self._stop_reason(choice, delta),
        )
        if request.return_token_ids:
            entry.token_ids = delta.token_ids
        echo_text, echo_offsets = self._echoes.get(choice.prompt.index, ("", ()))
        if choice.has_logprobs:
            entry.logprobs = self._logprobs.for_completion(
                delta,
                prompt=choice.prompt if first and request.echo else None,
                echo_chars=len(echo_text),
                echo_offsets=echo_offsets,
                num_top=request.num_logprobs or 0,
            )
        if first:
            self._add_prompt_fields(entry, choice.prompt)
            entry.text = echo_text + entry.text
        return entry

    def _decode_prompts(self) -> None:
        field = self._request.prompt
        prompts = {choice.prompt.index: choice.prompt for choice in self.answer.choices}
        for index, prompt in prompts.items():
            given = field if isinstance(field, str) else field[index]
            text = given if isinstance(given, str) and index not in self.answer.truncated_prompts else None
            self._echoes[index] = decode_prompt(self.answer.model, prompt.tokens, text)
