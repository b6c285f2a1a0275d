"""The way of a parsed request to its running choices. Every route that generates text goes through here."""

import asyncio
from array import array
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from fastapi import Request

from pdserve.common.sampling import Rules
from pdserve.router.api.answering.choice import Choice, Prompt, Usage
from pdserve.router.api.answering.prompts import prompts_for
from pdserve.router.api.answering.rules import rules_for
from pdserve.router.api.answering.sequences import (
    check_answers,
    check_request,
    check_rules,
    count_held_bytes,
    sequences_for,
    token_limit,
)
from pdserve.router.api.answering.structured import AskedGrammar, asked_grammar
from pdserve.router.api.guards.caller import caller_of
from pdserve.router.api.guards.memory import Lease
from pdserve.router.api.guards.rate_limits import check_affordable
from pdserve.router.api.parsing.schema import TextRequest
from pdserve.router.api.service.models import ModelSource, model_named
from pdserve.router.api.threads import off_loop
from pdserve.router.streams.generation import Cluster, Generation, Origin
from pdserve.router.text.model import ServedModel
from pdserve.router.text.output.output_text import OutputText

_BYTES_PER_CHOICE = 32  # in units of text to tokenize, which takes about as long as setting a choice up


@dataclass(frozen=True, slots=True)
class Answer:
    model: ServedModel
    choices: list[Choice]
    is_plain: bool  # it has neither reasoning nor calls
    memory: Lease
    takes_chunks: bool  # whether the client's version of HTTP has bodies with no stated length

    @property
    def usage(self) -> Usage:
        return Usage.of(self.choices)


@dataclass(frozen=True, slots=True)
class _Prepared:
    prompts: list[Sequence[int]]
    is_plain: bool
    rules: Rules
    grammar: AskedGrammar | None
    outputs: list[OutputText]  # one for each choice


@dataclass(frozen=True, slots=True)
class Answerer:
    cluster: Cluster
    get_model: ModelSource

    @asynccontextmanager
    async def start(
        self, request: TextRequest, http: Request, *, request_id: str, body_bytes: int
    ) -> AsyncIterator[Answer]:
        """Raises before anything runs if the request is refused. Leaving stops whatever is still running."""
        caller = caller_of(http)
        model = await model_named(request.model, self.get_model)
        known_len = self.cluster.known_max_model_len(model.key)
        work_bytes = body_bytes + _BYTES_PER_CHOICE * request.n
        prepared = await off_loop(lambda: _prepare(request, model, known_len), work_bytes)
        prompts = prepared.prompts
        num_choices = len(prepared.outputs)
        prompt_tokens = sum(map(len, prompts))
        caller.memory.take(count_held_bytes(request, prompt_tokens, num_choices))
        rules = prepared.rules
        if prepared.grammar:
            rules = replace(rules, grammar=await prepared.grammar.checked())
        check_rules(rules, num_choices)
        max_model_len = await self.cluster.max_model_len(model.key)

        origin = Origin(
            request_id=request_id,
            model_name=model.name,
            model_key=model.key,
            traceparent=http.headers.get("traceparent", ""),
            tenant=caller.tenant,
            budget=caller.meter,
        )
        salt = caller.cache_salt(request.cache_salt)
        sequences = sequences_for(request, prompts, model, rules, max_model_len, origin, salt)
        check_answers(request, sequences)
        if caller.meter:
            check_affordable(caller.meter, prompt_tokens, num_choices, token_limit(request)[1])
        generations = self.cluster.start(sequences)
        try:
            if caller.meter:
                caller.meter.spend(prompt_tokens)
                caller.meter.send_charges()
            choices = _choices(request, prompts, generations, prepared.outputs)
            yield Answer(
                model,
                choices,
                is_plain=prepared.is_plain,
                memory=caller.memory,
                takes_chunks=http.scope.get("http_version") != "1.0",
            )
        finally:
            for generation in reversed(generations):  # The end of a first choice would start those that wait for it.
                generation.close()
            if caller.meter:
                caller.meter.send_charges()


def _prepare(request: TextRequest, model: ServedModel, max_model_len: int | None) -> _Prepared:
    prompts = prompts_for(request, model, max_model_len)
    check_request(request, prompts.tokens, model)
    grammar = asked_grammar(request, model, prompts.markup)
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
    # They are held until the answer ends, and a list takes ten times the memory.
    packed: list[Sequence[int]] = [array("I", tokens) for tokens in prompts.tokens]
    return _Prepared(packed, prompts.markup is None, rules, grammar, outputs)


def _choices(
    request: TextRequest, prompts: list[Sequence[int]], generations: list[Generation], outputs: list[OutputText]
) -> list[Choice]:
    choices: list[Choice] = []
    has_logprobs = request.num_logprobs is not None
    for prompt_index, tokens in enumerate(prompts):
        first = prompt_index * request.n
        scored = None if request.num_prompt_logprobs is None else asyncio.Event()
        prompt = Prompt(prompt_index, tokens, generations[first], scored)
        for index in range(first, first + request.n):
            choices.append(Choice(index, prompt, generations[index], outputs[index], has_logprobs))
    return choices
