"""Turns a request's fields and its prompts into the sequences that the cluster is asked for."""

import random
from collections.abc import Sequence

from pdserve.common.sampling import MIN_TEMPERATURE, Rules, Sampling
from pdserve.router.api.answering.media_prompt import PromptMedia
from pdserve.router.api.answering.prompts import check_in_vocabulary
from pdserve.router.api.errors import invalid, too_long
from pdserve.router.api.guards.memory import (
    BYTES_PER_CHOICE,
    BYTES_PER_KEPT_LOGPROB,
    BYTES_PER_UNREAD_LOGPROB,
    BYTES_PER_VALUE,
)
from pdserve.router.api.limits import (
    GRAMMAR_PIECE_CHARS,
    MAX_ANSWER_TOKENS,
    MAX_CHOICE_RULES,
    MAX_CHOICE_TOKENS,
    MAX_CHOICES,
    MAX_PROMPT_LOGPROBS,
    MAX_UNSTREAMED_LOGPROBS,
)
from pdserve.router.api.parsing.schema import DEFAULT_COMPLETION_TOKENS, ChatRequest, TextRequest
from pdserve.router.streams.generation import MAX_UNREAD_TOKENS, GenerationRequest, Origin
from pdserve.router.text.model import ServedModel

# With a `top_p` below this, only the best token has a chance, and the value may round to 0 on a node.
_MIN_TOP_P = 1e-9
# An unread token with logprobs takes hundreds of times the memory of one without, so fewer may wait for their client.
_MAX_UNREAD_WITH_LOGPROBS_PER_CHOICE = 128
_MAX_UNREAD_WITH_LOGPROBS_PER_REQUEST = 2**14


def check_request(request: TextRequest, prompts: list[list[int]], model: ServedModel) -> None:
    """Makes the checks that do not have to wait for a node."""
    check_in_vocabulary(max(request.stop_token_ids, default=0), model, "stop_token_ids")
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("n", f"{request.n} choices for each of {len(prompts)} prompts are more than {MAX_CHOICES}")
    prompt_tokens = sum(map(len, prompts))
    copied_tokens = prompt_tokens * request.n
    if copied_tokens > MAX_CHOICE_TOKENS:
        raise invalid("n", f"{request.n} choices times {prompt_tokens} prompt tokens are more than {MAX_CHOICE_TOKENS}")
    if request.num_prompt_logprobs is not None:
        per_token = request.num_prompt_logprobs + 1
        if copied_tokens * per_token > MAX_PROMPT_LOGPROBS:
            param = "logprobs" if request.prompt_logprobs is None else "prompt_logprobs"
            problem = f"{per_token} scores for each of {copied_tokens} prompt tokens"
            raise invalid(param, f"{problem} are more than {MAX_PROMPT_LOGPROBS}")
    if isinstance(request, ChatRequest) and request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    param, max_tokens = request.token_limit
    echoes_prompt = request.echo and not isinstance(request, ChatRequest)
    if max_tokens == 0 and request.prompt_logprobs is None and not echoes_prompt:
        raise invalid(param, "must be at least 1, unless a completion's echo or prompt_logprobs is asked for")


def check_rules_size(rules: Rules, num_choices: int) -> None:
    """Each choice takes its own copy of the rules to a node, where the engine reads it between two steps."""
    size = len(rules.logit_bias) + sum(map(len, rules.bad_words)) + len(rules.grammar) // GRAMMAR_PIECE_CHARS
    size += len(rules.allowed_tokens)
    if num_choices * size > MAX_CHOICE_RULES:
        problem = f"{num_choices} choices are too many for this logit_bias, bad_words, allowed_token_ids and grammar"
        raise invalid("n", f"{problem}; the limit is {MAX_CHOICE_RULES // size}")


def check_answer_size(request: TextRequest, sequences: list[GenerationRequest]) -> None:
    tokens = sum(sequence.max_tokens for sequence in sequences)
    if tokens > MAX_ANSWER_TOKENS:
        problem = f"{len(sequences)} choices of up to {tokens} tokens in all are more than {MAX_ANSWER_TOKENS}"
        raise invalid("n", f"{problem}; lower max_tokens or n")
    if not request.stream and request.num_logprobs is not None:
        per_token = request.num_logprobs + 1
        if tokens * per_token > MAX_UNSTREAMED_LOGPROBS:
            problem = f"{per_token} scores for each of up to {tokens} tokens are more than {MAX_UNSTREAMED_LOGPROBS}"
            raise invalid("logprobs", f"{problem}; lower max_tokens or n, or stream the answer")


def count_held_bytes(request: TextRequest, prompt_tokens: int, num_choices: int) -> int:
    """Estimates the memory that the request's prompts and sequences hold, even if its client reads nothing."""
    # The request and each of its choices hold a copy of the prompt, at 4 bytes a token.
    size_bytes = 4 * prompt_tokens * (1 + request.n) + num_choices * BYTES_PER_CHOICE
    if request.echo:
        size_bytes += prompt_tokens * BYTES_PER_VALUE
    if request.num_prompt_logprobs is not None:
        size_bytes += prompt_tokens * (request.num_prompt_logprobs + 1) * BYTES_PER_KEPT_LOGPROB
    if request.num_logprobs is not None:
        # Besides the unread tokens, as many again may have been read and be waiting to be sent.
        unsent_tokens = 2 * num_choices * _max_unread_tokens(request, num_choices)
        size_bytes += unsent_tokens * (request.num_logprobs + 4) * BYTES_PER_UNREAD_LOGPROB
    return size_bytes


def sequences_for(
    request: TextRequest,
    prompts: list[Sequence[int]],
    model: ServedModel,
    *,
    media: PromptMedia,
    rules: Rules,
    max_model_len: int,
    origin: Origin,
    cache_salt: str,
    token_cap: int | None,
) -> list[GenerationRequest]:
    """`token_cap` lowers the token limit of each sequence, whether the request gives one or not."""
    # A grammar ends with an EOS token, so `ignore_eos` has no effect together with one.
    eos_token_ids = () if request.ignore_eos and not rules.grammar else model.eos_token_ids
    stop_token_ids = tuple(sorted({*request.stop_token_ids, *eos_token_ids}))
    num_choices = len(prompts) * request.n
    sequences = []
    for prompt in prompts:
        max_tokens = _max_tokens(request, media.count_positions(len(prompt)), model, max_model_len, num_choices)
        if token_cap is not None:
            max_tokens = min(max_tokens, token_cap)
        if request.min_tokens > max_tokens:
            raise invalid("min_tokens", f"is more than the {max_tokens} tokens that the answer may have")
        sampling = _sampling(request, model)
        sequences += [
            GenerationRequest(
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=sampling.for_choice(choice) if choice else sampling,
                stop_token_ids=stop_token_ids,
                choice=choice,
                origin=origin,
                rules=rules,
                prompt_logprobs=None if choice else request.num_prompt_logprobs,
                cache_salt=cache_salt,
                priority=request.priority,
                max_unread_tokens=_max_unread_tokens(request, num_choices),
                media=media.spans,
            )
            for choice in range(request.n)
        ]
    return sequences


def _max_unread_tokens(request: TextRequest, num_choices: int) -> int:
    if request.num_logprobs is None:
        return MAX_UNREAD_TOKENS
    return min(_MAX_UNREAD_WITH_LOGPROBS_PER_CHOICE, _MAX_UNREAD_WITH_LOGPROBS_PER_REQUEST // num_choices)


def _sampling(request: TextRequest, model: ServedModel) -> Sampling:
    defaults = model.defaults
    temperature = defaults.temperature if request.temperature is None else request.temperature
    top_p = defaults.top_p if request.top_p is None else request.top_p
    top_k = defaults.top_k if request.top_k is None else request.top_k
    min_p = defaults.min_p if request.min_p is None else request.min_p
    seed = random.getrandbits(64) if request.seed is None else request.seed % 2**64
    is_greedy = temperature < MIN_TEMPERATURE or top_p < _MIN_TOP_P
    if is_greedy:
        return Sampling(seed=seed, logprobs=request.num_logprobs)
    return Sampling(
        temperature=temperature,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=top_p,
        seed=seed,
        min_p=min_p,
        logprobs=request.num_logprobs,
    )


def _prompt_param(request: TextRequest) -> str:
    if isinstance(request, ChatRequest):
        return "prompt_token_ids" if request.prompt_token_ids else "messages"
    return "prompt"


def _max_tokens(
    request: TextRequest, prompt_tokens: int, model: ServedModel, max_model_len: int, num_choices: int
) -> int:
    is_chat = isinstance(request, ChatRequest)
    room = max_model_len - prompt_tokens
    param, requested = request.token_limit
    min_room = 0 if requested == 0 else 1
    if room < min_room:
        problem = f"the prompt has {prompt_tokens} tokens, which leaves no room for an answer"
        raise too_long(_prompt_param(request), max_model_len, problem)
    if requested is None:
        default = (model.defaults.max_new_tokens or room) if is_chat else DEFAULT_COMPLETION_TOKENS
        default = min(default, MAX_ANSWER_TOKENS // num_choices)
        return min(room, max(default, request.min_tokens))
    if requested > room and not request.token_limit_is_cap:
        total = prompt_tokens + requested
        problem = f"you requested {total} tokens ({prompt_tokens} in the prompt, {requested} in {param})"
        raise too_long(param, max_model_len, problem)
    return min(requested, room)
