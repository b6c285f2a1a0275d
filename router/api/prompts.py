"""Turns a request's prompt or messages into token ids that a node can take."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from router.api.errors import invalid
from router.api.limits import MAX_PROMPTS
from router.api.messages import template_messages
from router.api.schema import ChatRequest, CompletionRequest
from router.text.model import ServedModel
from router.text.template import RenderError

# Up to here, tokenizing holds the event loop for under a millisecond.
_MAX_INLINE_BYTES = 1024
# Few threads, because tokenizing takes over a hundred times the text's size in memory.
_THREADS = ThreadPoolExecutor(4, thread_name_prefix="tokenize")


async def completion_prompts(request: CompletionRequest, model: ServedModel, body_bytes: int) -> list[list[int]]:
    items = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    kinds = set(map(type, items))
    if kinds == {int}:
        return _checked([cast(list[int], items)], model, "prompt")
    if len(kinds) > 1:
        raise invalid("prompt", "must be a string, or a list of only strings, only token ids or only lists of them")
    if len(items) > MAX_PROMPTS:
        raise invalid("prompt", f"a request takes at most {MAX_PROMPTS} prompts, and this one has {len(items)}")
    if not all(items):
        raise invalid("prompt", "must not be empty")
    if kinds == {list}:
        return _checked(cast(list[list[int]], items), model, "prompt")

    def encode() -> list[list[int]]:
        prompts = model.encode(cast(list[str], items), add_special_tokens=request.add_special_tokens)
        return _checked(prompts, model, "prompt")

    return await _run(encode, body_bytes)


async def chat_prompts(request: ChatRequest, model: ServedModel, body_bytes: int) -> list[list[int]]:
    template = model.chat_template
    if template is None:
        raise invalid("messages", f"the model {model.name!r} has no chat template; use /v1/completions")

    def encode() -> list[list[int]]:
        try:
            text = template.render(
                template_messages(request.messages),
                add_generation_prompt=request.add_generation_prompt,
                variables=request.chat_template_kwargs,
            )
        except RenderError as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        return _checked(model.encode([text], add_special_tokens=request.add_special_tokens), model, "messages")

    return await _run(encode, body_bytes)


def check_in_vocabulary(largest_id: int, model: ServedModel, param: str) -> None:
    if largest_id >= model.vocab_size:
        raise invalid(param, f"token id {largest_id} is outside the model's vocabulary of {model.vocab_size} tokens")


def _checked(prompts: list[list[int]], model: ServedModel, param: str) -> list[list[int]]:
    for prompt in prompts:
        if not prompt:
            raise invalid(param, "must come to at least one token")
        # Tokenized text is checked too: a tokenizer may have added tokens that the model has no row for.
        check_in_vocabulary(max(prompt), model, param)
    return prompts


async def _run(encode: Callable[[], list[list[int]]], body_bytes: int) -> list[list[int]]:
    if body_bytes <= _MAX_INLINE_BYTES:
        return encode()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, encode)
