"""Turns a request's fields and one of its prompts into the sequences that the cluster is asked for."""

import random

from pdcluster.sampling import MIN_TEMPERATURE, Sampling
from router.api.errors import ApiError
from router.api.schema import ChatRequest, GenerationFields
from router.generation import GenerationRequest, Origin
from router.text.model import ServedModel

_DEFAULT_COMPLETION_TOKENS = 16
# Below this only the best token has a chance, and the value may round to 0 on a node.
_MIN_TOP_P = 1e-9


def sequences_for(
    request: GenerationFields, prompt: list[int], model: ServedModel, max_model_len: int, origin: Origin
) -> list[GenerationRequest]:
    stop_token_ids = {*request.stop_token_ids, *(() if request.ignore_eos else model.eos_token_ids)}
    max_tokens = _max_tokens(request, len(prompt), max_model_len)
    sampling, stops = _sampling(request, model), tuple(sorted(stop_token_ids))
    return [
        GenerationRequest(prompt, max_tokens, sampling.for_choice(choice), stops, choice, origin)
        for choice in range(request.n)
    ]


def _sampling(request: GenerationFields, model: ServedModel) -> Sampling:
    seed = random.getrandbits(64) if request.seed is None else request.seed % 2**64
    if request.temperature < MIN_TEMPERATURE or request.top_p < _MIN_TOP_P:
        return Sampling(seed=seed)
    top_k = request.top_k if 0 < request.top_k < model.vocab_size else 0
    return Sampling(temperature=request.temperature, top_k=top_k, top_p=request.top_p, seed=seed)


def _max_tokens(request: GenerationFields, prompt_tokens: int, max_model_len: int) -> int:
    is_chat = isinstance(request, ChatRequest)
    room = max_model_len - prompt_tokens
    asked = request.max_completion_tokens or request.max_tokens
    if room < 1:
        problem = f"the prompt has {prompt_tokens} tokens, which leaves no room for an answer"
        raise _too_long("messages" if is_chat else "prompt", max_model_len, problem)
    if asked is None:
        return room if is_chat else min(room, _DEFAULT_COMPLETION_TOKENS)
    if asked > room:
        param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        problem = f"you requested {prompt_tokens + asked} tokens ({prompt_tokens} in the prompt, {asked} in {param})"
        raise _too_long(param, max_model_len, problem)
    return asked


def _too_long(param: str, max_model_len: int, problem: str) -> ApiError:
    # Clients search the message for these words, in OpenAI's wording, to decide to shorten a conversation.
    message = f"This model's maximum context length is {max_model_len} tokens. However, {problem}."
    return ApiError(400, message, param=param, code="context_length_exceeded")
