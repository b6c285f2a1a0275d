"""Takes a parsed request to its running choices. Every route that generates text goes through here."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from fastapi import Request

from pdserve.common.sampling import Reasoning, Rules
from pdserve.router.api.answering.choice import Choice, SharedPrompt, Usage
from pdserve.router.api.answering.media_prompt import PromptMedia
from pdserve.router.api.answering.prompts import TokenizedPrompts, prompts_for
from pdserve.router.api.answering.response_limit import LimitedResponse
from pdserve.router.api.answering.rules import find_reasoning, rules_for
from pdserve.router.api.answering.sequences import (
    check_answer_size,
    check_request,
    check_rules_size,
    count_held_bytes,
    sequences_for,
)
from pdserve.router.api.answering.structured import RequestedGrammar, requested_grammar
from pdserve.router.api.answering.truncation import FIT_CONTEXT
from pdserve.router.api.errors import ApiError
from pdserve.router.api.guards.key_guard import caller_of
from pdserve.router.api.guards.memory import MemoryReservation
from pdserve.router.api.guards.rate_limits import check_affordable
from pdserve.router.api.media.loader import LoadedMedia, MediaLoader
from pdserve.router.api.parsing.schema import ChatRequest, TextRequest
from pdserve.router.api.sending.connection import REQUEST_ID, while_connected
from pdserve.router.api.sending.pacing import Pacing
from pdserve.router.media.store import media_store
from pdserve.router.streams.generation import Cluster, Generation, Origin
from pdserve.router.text.model import ServedModel
from pdserve.router.text.output.output_text import OutputText
from pdserve.router.text.threads import run_off_loop

# Gives the model for the name in a request. It may wait a bounded time for the model, and raise `UnavailableError`.
ModelSource = Callable[[str], Awaitable[ServedModel]]

# These names mean whichever model is served. FastDeploy's examples send "default" and "null".
_PLACEHOLDER_NAMES = ("", "default", "null")
# Setting up one choice takes about as long as tokenizing this many bytes.
_WORK_BYTES_PER_CHOICE = 32
_WORK_BYTES_WITH_MEDIA = 2**12


async def find_served_model(name: str, get_model: ModelSource) -> ServedModel:
    """Returns the model that a request names, or raises a 404."""
    model = await get_model(name)
    if name not in (model.name, *model.aliases, *_PLACEHOLDER_NAMES):
        message = f"the model {name[:200]!r} is not served here; the served model is {model.name!r}"
        raise ApiError(404, message, param="model", code="model_not_found")
    return model


@dataclass(frozen=True, slots=True)
class Answer:
    """The running choices of one request, with what a protocol needs in order to send them."""

    model: ServedModel
    choices: list[Choice]
    is_plain: bool  # The answer is not parsed for reasoning or tool calls.
    memory: MemoryReservation
    allows_chunked: bool  # The client's version of HTTP allows a body without a Content-Length.
    pacing: Pacing
    truncated_prompts: frozenset[int]  # The indexes of the prompts that `truncate_prompt_tokens` has cut.

    @property
    def usage(self) -> Usage:
        return Usage.of(self.choices)

    def close(self) -> None:
        """Stops the choices that are still running."""
        _close_all([choice.generation for choice in self.choices])


@dataclass(frozen=True, slots=True)
class _Prepared:
    prompts: list[Sequence[int]]
    media: PromptMedia
    truncated_prompts: frozenset[int]
    is_plain: bool
    rules: Rules
    grammar: RequestedGrammar | None
    outputs: list[OutputText]  # One for each choice.
    response_max_tokens: int | None
    # The reasoning that `response_max_tokens` does not count. If there is none, the nodes can apply that limit.
    uncounted_reasoning: Reasoning | None


@dataclass(frozen=True, slots=True)
class Answerer:
    cluster: Cluster
    get_model: ModelSource
    pacing: Pacing
    media_loader: MediaLoader

    async def load_media(self, request: TextRequest, http: Request, model: ServedModel, body_bytes: int) -> LoadedMedia:
        if not isinstance(request, ChatRequest):
            return {}
        return await self.media_loader.load(request, model, caller_of(http), body_bytes=body_bytes)

    async def tokenize(
        self, request: ChatRequest, http: Request, model: ServedModel, body_bytes: int
    ) -> TokenizedPrompts:
        """Makes the prompt that `start` would, and starts nothing."""
        async with while_connected(http.receive):
            loaded = await self.load_media(request, http, model, body_bytes)
        return await run_off_loop(lambda: prompts_for(request, model, loaded=loaded), body_bytes + work_of(loaded))

    @asynccontextmanager
    async def start(
        self,
        request: TextRequest,
        http: Request,
        *,
        request_id: str,
        body_bytes: int,
        loaded: LoadedMedia | None = None,
    ) -> AsyncIterator[Answer]:
        """Starts the request's sequences, and stops those that still run when the context is left.

        If the request is refused, it raises before any sequence has started. The media are loaded unless given.
        """
        caller = caller_of(http)
        model = await find_served_model(request.model, self.get_model)
        known_max_model_len = self.cluster.known_max_model_len(model.key)
        if request.truncate_prompt_tokens == FIT_CONTEXT:
            known_max_model_len = await self.cluster.max_model_len(model.key)
        if loaded is None:
            loaded = await self.load_media(request, http, model, body_bytes)
        work_bytes = body_bytes + _WORK_BYTES_PER_CHOICE * request.n + work_of(loaded)
        prepared = await run_off_loop(lambda: _prepare(request, model, known_max_model_len, loaded), work_bytes)
        num_choices = len(prepared.outputs)
        prompt_tokens = sum(map(len, prepared.prompts))
        caller.memory.reserve(count_held_bytes(request, prompt_tokens, num_choices))
        rules = prepared.rules
        if prepared.grammar:
            rules = replace(rules, grammar=await prepared.grammar.compile())
        check_rules_size(rules, num_choices)
        max_model_len = await self.cluster.max_model_len(model.key)

        origin = Origin(
            request_id=request_id,
            http_request_id=http.scope.get(REQUEST_ID, ""),
            model_name=model.name,
            model_key=model.key,
            traceparent=http.headers.get("traceparent", ""),
            tenant=caller.tenant,
            budget=caller.meter,
        )
        sequences = sequences_for(
            request,
            prepared.prompts,
            model,
            media=prepared.media,
            rules=rules,
            max_model_len=max_model_len,
            origin=origin,
            cache_salt=caller.cache_salt(request.cache_salt),
            token_cap=None if prepared.uncounted_reasoning else prepared.response_max_tokens,
        )
        check_answer_size(request, sequences)
        if caller.meter:
            _, max_tokens = request.token_limit
            check_affordable(caller.meter, prompt_tokens=prompt_tokens, num_choices=num_choices, max_tokens=max_tokens)

        generations = self.cluster.start(sequences)
        # Any resume may need the pixels again. No node can ask for them before this task next waits.
        hold = media_store.hold(prepared.media.media) if prepared.media.media else None
        try:
            if caller.meter:
                caller.meter.spend(prompt_tokens)
                caller.meter.send_charges()
            yield Answer(
                model=model,
                choices=_make_choices(request, prepared, generations),
                is_plain=prepared.is_plain,
                memory=caller.memory,
                allows_chunked=http.scope.get("http_version") != "1.0",
                pacing=self.pacing,
                truncated_prompts=prepared.truncated_prompts,
            )
        finally:
            _close_all(generations)
            if hold:
                hold.release()
            if caller.meter:
                caller.meter.send_charges()


def work_of(loaded: LoadedMedia) -> int:
    """Returns a size for `run_off_loop` that keeps the expansion of media off the event loop."""
    return _WORK_BYTES_WITH_MEDIA if loaded else 0


def _close_all(generations: list[Generation]) -> None:
    # The order is reversed, because closing a prompt's first choice would start the choices that wait for it.
    for generation in reversed(generations):
        generation.close()


def _prepare(request: TextRequest, model: ServedModel, max_model_len: int | None, loaded: LoadedMedia) -> _Prepared:
    """Does the blocking work that grows with the request's size."""
    prompts = prompts_for(request, model, max_model_len, loaded)
    check_request(request, prompts.tokens, model)
    grammar = requested_grammar(request, model, prompts.markup)
    rules = rules_for(request, model, prompts.markup, has_grammar=grammar is not None)
    outputs = [
        OutputText(
            model,
            tokens,
            stops=request.stop_strings,
            skip_special_tokens=request.skip_special_tokens,
            include_stop=request.include_stop_str_in_output,
            min_tokens=request.min_tokens,
            markup=prompts.markup,
        )
        for tokens in prompts.tokens
        for _ in range(request.n)
    ]
    response_max_tokens = request.response_max_tokens if isinstance(request, ChatRequest) else None
    return _Prepared(
        # The prompts are held until the answer ends, and a list takes ten times the memory of an array.
        prompts=[array("I", tokens) for tokens in prompts.tokens],
        media=prompts.media,
        truncated_prompts=prompts.truncated,
        is_plain=prompts.markup is None,
        rules=rules,
        grammar=grammar,
        outputs=outputs,
        response_max_tokens=response_max_tokens,
        uncounted_reasoning=find_reasoning(model, prompts.markup) if response_max_tokens else None,
    )


def _make_choices(request: TextRequest, prepared: _Prepared, generations: list[Generation]) -> list[Choice]:
    reasoning = prepared.uncounted_reasoning
    if reasoning and prepared.response_max_tokens:
        generations = [LimitedResponse(each, reasoning, prepared.response_max_tokens) for each in generations]
    choices: list[Choice] = []
    for prompt_index, tokens in enumerate(prepared.prompts):
        first_index = prompt_index * request.n
        prompt = SharedPrompt(
            index=prompt_index,
            tokens=tokens,
            media=prepared.media,
            first_generation=generations[first_index],
            logprobs_ready=None if request.num_prompt_logprobs is None else asyncio.Event(),
        )
        for index in range(first_index, first_index + request.n):
            choice = Choice(
                index=index,
                prompt=prompt,
                generation=generations[index],
                output=prepared.outputs[index],
                has_logprobs=request.num_logprobs is not None,
            )
            choices.append(choice)
    return choices
