"""The way of a parsed request to its running choices. Every route that generates text goes through here."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from fastapi import Request

from pdcluster.sampling import Rules
from router.api.choice import Choice, Prompt, Usage
from router.api.models import ModelSource, model_named
from router.api.prompts import Prompts, prompts_for
from router.api.rules import rules_for
from router.api.schema import TextRequest
from router.api.sequences import check_request, check_rules, check_scores, sequences_for
from router.api.structured import AskedGrammar, asked_grammar
from router.api.threads import off_loop
from router.generation import Cluster, Generation, Origin
from router.text.model import ServedModel
from router.text.output import OutputText


@dataclass(frozen=True, slots=True)
class Answer:
    model: ServedModel
    choices: list[Choice]
    is_plain: bool  # it has neither reasoning nor calls

    @property
    def usage(self) -> Usage:
        return Usage.of(self.choices)


@dataclass(frozen=True, slots=True)
class Answerer:
    cluster: Cluster
    get_model: ModelSource

    @asynccontextmanager
    async def start(
        self, request: TextRequest, http: Request, *, request_id: str, body_bytes: int
    ) -> AsyncIterator[Answer]:
        """Raises before anything runs if the request is refused. Leaving stops whatever is still running.

        If the request's state has `charge`, it is called with the number of prompt tokens once they have started, and
        with that of the generated ones however they end.
        """
        model = await model_named(request.model, self.get_model)
        known_len = self.cluster.known_max_model_len(model.key)
        prompts, rules, grammar = await off_loop(lambda: _prepare(request, model, known_len), body_bytes)
        if grammar:
            rules = replace(rules, grammar=await grammar.checked())
        check_rules(rules, len(prompts.tokens) * request.n)
        max_model_len = await self.cluster.max_model_len(model.key)
        origin = Origin(request_id, model.name, model.key, http.headers.get("traceparent", ""))
        sequences = [
            sequence
            for prompt in prompts.tokens
            for sequence in sequences_for(request, prompt, model, rules, max_model_len, origin)
        ]
        check_scores(request, sequences)
        charge: Callable[[int], object] = getattr(http.state, "charge", lambda tokens: None)
        generations = self.cluster.start(sequences)
        choices: list[Choice] = []
        try:
            charge(sum(map(len, prompts.tokens)))
            choices = _choices(request, model, prompts, generations)
            yield Answer(model, choices, is_plain=prompts.markup is None)
        finally:
            for generation in reversed(generations):  # The end of a first choice would start those that wait for it.
                generation.close()
            charge(sum(choice.output.num_tokens for choice in choices))


def _prepare(
    request: TextRequest, model: ServedModel, max_model_len: int | None
) -> tuple[Prompts, Rules, AskedGrammar | None]:
    prompts = prompts_for(request, model, max_model_len)
    check_request(request, prompts.tokens, model)
    grammar = asked_grammar(request, model, prompts.markup)
    return prompts, rules_for(request, model, prompts.markup, has_grammar=grammar is not None), grammar


def _choices(request: TextRequest, model: ServedModel, prompts: Prompts, generations: list[Generation]) -> list[Choice]:
    choices: list[Choice] = []
    for index, tokens in enumerate(prompts.tokens):
        own = generations[index * request.n : (index + 1) * request.n]
        prompt = Prompt(index, tokens, own[0], None if request.num_prompt_logprobs is None else asyncio.Event())
        for generation in own:
            output = OutputText(
                model,
                tokens,
                stops=request.stop_strings,
                skip_special_tokens=request.skip_special_tokens,
                include_stop=request.include_stop_str_in_output,
                min_tokens=request.min_tokens,
                markup=prompts.markup,
            )
            choices.append(Choice(len(choices), prompt, generation, output, request.num_logprobs is not None))
    return choices
