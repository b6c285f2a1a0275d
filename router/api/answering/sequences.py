"""Turns a request's fields and its prompts into the sequences that the cluster is asked for."""

import random
from collections.abc import Sequence

from pdserve.common.sampling import MIN_TEMPERATURE, Rules, Sampling
from pdserve.router.api.answering.prompts import check_in_vocabulary
from pdserve.router.api.errors import invalid, too_long
from pdserve.router.api.guards.memory import (
    BYTES_PER_CHOICE,
    BYTES_PER_KEPT_SCORE,
    BYTES_PER_UNREAD_SCORE,
    BYTES_PER_VALUE,
)
from pdserve.router.api.limits import (
    GRAMMAR_PIECE_CHARS,
    MAX_ANSWER_TOKENS,
    MAX_CHOICE_RULES,
    MAX_CHOICE_TOKENS,
    MAX_CHOICES,
    MAX_PROMPT_SCORES,
    MAX_UNSTREAMED_SCORES,
)
from pdserve.router.api.parsing.schema import ChatRequest, TextRequest
from pdserve.router.streams.generation import MAX_UNREAD_TOKENS, GenerationRequest, Origin
from pdserve.router.text.model import ServedModel

_DEFAULT_COMPLETION_TOKENS = 16
# Below this only the best token has a chance, and the value may round to 0 on a node.
_MIN_TOP_P = 1e-9
# A token that waits for its client with its scores takes hundreds of times the memory of one without.
_MAX_UNREAD_SCORED_PER_CHOICE = 128
_MAX_UNREAD_SCORED_PER_REQUEST = 2**14


def check_request(request: TextRequest, prompts: list[list[int]], model: ServedModel) -> None:
    """What can be refused without waiting for a node."""
    check_in_vocabulary(max(request.stop_token_ids, default=0), model, "stop_token_ids")
    is_chat = isinstance(request, ChatRequest)
    tokens = sum(map(len, prompts))
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("n", f"{request.n} choices for each of {len(prompts)} prompts are more than {MAX_CHOICES}")
    if tokens * request.n > MAX_CHOICE_TOKENS:
        raise invalid("n", f"{request.n} choices times {tokens} prompt tokens are more than {MAX_CHOICE_TOKENS}")
    if (top := request.num_prompt_logprobs) is not None and tokens * request.n * (top + 1) > MAX_PROMPT_SCORES:
        problem = f"{top + 1} scores for each of {tokens * request.n} prompt tokens are more than {MAX_PROMPT_SCORES}"
        raise invalid("logprobs" if request.prompt_logprobs is None else "prompt_logprobs", problem)
    if isinstance(request, ChatRequest) and request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    param, asked = token_limit(request)
    if asked == 0 and request.prompt_logprobs is None and (is_chat or not request.echo):
        raise invalid(param, "must be at least 1, unless a completion's echo or prompt_logprobs is asked for")


def check_rules(rules: Rules, choices: int) -> None:
    """Each choice takes its own copy of the rules to a node, whose engine reads it between two steps."""
    size = len(rules.logit_bias) + sum(map(len, rules.bad_words)) + len(rules.grammar) // GRAMMAR_PIECE_CHARS
    if choices * size > MAX_CHOICE_RULES:
        problem = f"{choices} choices are too many for a logit_bias, bad_words and grammar of this size"
        raise invalid("n", f"{problem}; the limit is {MAX_CHOICE_RULES // size}")


def check_answers(request: TextRequest, sequences: list[GenerationRequest]) -> None:
    tokens = sum(sequence.max_tokens for sequence in sequences)
    if tokens > MAX_ANSWER_TOKENS:
        problem = f"{len(sequences)} choices of up to {tokens} tokens in all are more than {MAX_ANSWER_TOKENS}"
        raise invalid("n", f"{problem}; lower max_tokens or n")
    if not request.stream and (top := request.num_logprobs) is not None and tokens * (top + 1) > MAX_UNSTREAMED_SCORES:
        problem = f"{top + 1} scores for each of up to {tokens} tokens are more than {MAX_UNSTREAMED_SCORES}"
        raise invalid("logprobs", f"{problem}; lower max_tokens or n, or stream the answer")


def count_held_bytes(request: TextRequest, prompt_tokens: int, num_choices: int) -> int:
    """What the request's prompts and sequences hold while it runs, even if its client reads nothing."""
    size_bytes = 4 * prompt_tokens * (1 + request.n) + num_choices * BYTES_PER_CHOICE
    if request.echo:
        size_bytes += prompt_tokens * BYTES_PER_VALUE
    if (top := request.num_prompt_logprobs) is not None:
        size_bytes += prompt_tokens * (top + 1) * BYTES_PER_KEPT_SCORE
    if (top := request.num_logprobs) is not None:
        # As many again may have been read, and wait for their turn to be sent.
        unsent_tokens = 2 * num_choices * _max_unread_tokens(request, num_choices)
        size_bytes += unsent_tokens * (top + 4) * BYTES_PER_UNREAD_SCORE
    return size_bytes


def sequences_for(
    request: TextRequest,
    prompts: list[Sequence[int]],
    model: ServedModel,
    rules: Rules,
    max_model_len: int,
    origin: Origin,
    cache_salt: str,
) -> list[GenerationRequest]:
    eos = () if request.ignore_eos and not rules.grammar else model.eos_token_ids  # A grammar ends with it.
    stops = tuple(sorted({*request.stop_token_ids, *eos}))
    num_choices = len(prompts) * request.n
    sequences = []
    for prompt in prompts:
        max_tokens = _max_tokens(request, len(prompt), model, max_model_len, num_choices)
        if request.min_tokens > max_tokens:
            raise invalid("min_tokens", f"is more than the {max_tokens} tokens that the answer may have")
        sampling = _sampling(request, model)
        sequences += [
            GenerationRequest(
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=sampling.for_choice(choice) if choice else sampling,
                stop_token_ids=stops,
                choice=choice,
                origin=origin,
                rules=rules,
                prompt_logprobs=None if choice else request.num_prompt_logprobs,
                cache_salt=cache_salt,
                priority=request.priority,
                max_unread_tokens=_max_unread_tokens(request, num_choices),
            )
            for choice in range(request.n)
        ]
    return sequences


def _max_unread_tokens(request: TextRequest, num_choices: int) -> int:
    if request.num_logprobs is None:
        return MAX_UNREAD_TOKENS
    return min(_MAX_UNREAD_SCORED_PER_CHOICE, _MAX_UNREAD_SCORED_PER_REQUEST // num_choices)


def _sampling(request: TextRequest, model: ServedModel) -> Sampling:
    defaults = model.defaults
    temperature = defaults.temperature if request.temperature is None else request.temperature
    top_p = defaults.top_p if request.top_p is None else request.top_p
    top_k = defaults.top_k if request.top_k is None else request.top_k
    min_p = defaults.min_p if request.min_p is None else request.min_p
    seed = random.getrandbits(64) if request.seed is None else request.seed % 2**64
    if temperature < MIN_TEMPERATURE or top_p < _MIN_TOP_P:
        return Sampling(seed=seed, logprobs=request.num_logprobs)
    return Sampling(temperature, top_k if 0 < top_k < model.vocab_size else 0, top_p, seed, min_p, request.num_logprobs)


def token_limit(request: TextRequest) -> tuple[str, int | None]:
    if request.max_completion_tokens is not None:
        return "max_completion_tokens", request.max_completion_tokens
    return "max_tokens", request.max_tokens


def _max_tokens(
    request: TextRequest, prompt_tokens: int, model: ServedModel, max_model_len: int, num_choices: int
) -> int:
    is_chat = isinstance(request, ChatRequest)
    room = max_model_len - prompt_tokens
    param, asked = token_limit(request)
    if room < (0 if asked == 0 else 1):
        problem = f"the prompt has {prompt_tokens} tokens, which leaves no room for an answer"
        raise too_long("messages" if is_chat else "prompt", max_model_len, problem)
    if asked is None:
        usual = (model.defaults.max_new_tokens or room) if is_chat else _DEFAULT_COMPLETION_TOKENS
        return min(room, max(min(usual, MAX_ANSWER_TOKENS // num_choices), request.min_tokens))
    if asked > room:
        problem = f"you requested {prompt_tokens + asked} tokens ({prompt_tokens} in the prompt, {asked} in {param})"
        raise too_long(param, max_model_len, problem)
    return asked
