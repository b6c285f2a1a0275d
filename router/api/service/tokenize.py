"""vLLM's routes /tokenize and /detokenize."""

from collections.abc import Callable
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Struct

from pdserve.router.api.answering.answer import Answerer, find_served_model
from pdserve.router.api.answering.prompts import check_in_vocabulary, refuse_if_far_too_long
from pdserve.router.api.errors import invalid
from pdserve.router.api.guards.key_guard import caller_of
from pdserve.router.api.parsing.body import read_request
from pdserve.router.api.parsing.schema import ChatRequest, Messages, TokenId, ToolChoice, Tools
from pdserve.router.api.service.openapi import describe
from pdserve.router.text.grammars.json_schema import Json
from pdserve.router.text.model import ServedModel
from pdserve.router.text.threads import run_off_loop


class TokenizeRequest(Struct):
    """Either `prompt` or `messages`."""

    model: str = ""
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = ()
    tool_choice: ToolChoice = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None  # The default is true with a prompt, and false with messages.
    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str | None] | None


class DetokenizeRequest(Struct):
    tokens: list[TokenId]
    model: str = ""
    skip_special_tokens: bool = False


class Detokenized(Struct):
    prompt: str


def token_routes(answerer: Answerer) -> APIRouter:
    routes = APIRouter()

    async def respond(http: Request, work: Callable[[], Struct], work_bytes: int) -> Response:
        content = await run_off_loop(lambda: msgspec.json.encode(work()), work_bytes)
        caller_of(http).memory.reserve(len(content))
        return Response(content, media_type="application/json")

    @routes.post("/tokenize", openapi_extra=describe(request=TokenizeRequest, reply=Tokenized))
    async def tokenize(http: Request) -> Response:
        """The token ids that a completion or a chat completion would be prompted with."""
        request, body_bytes = await read_request(http, TokenizeRequest)
        model = await find_served_model(request.model, answerer.get_model)
        if request.prompt is not None and request.messages is None:
            tokens = await run_off_loop(partial(_tokenize_text, request.prompt, request, model), body_bytes)
        else:
            (tokens,) = (await answerer.tokenize(_chat_request(request), http, model, body_bytes)).tokens

        def work() -> Tokenized:
            return Tokenized(
                count=len(tokens),
                max_model_len=answerer.cluster.known_max_model_len(model.key),
                tokens=tokens,
                token_strs=_token_strs(tokens, model) if request.return_token_strs else None,
            )

        return await respond(http, work, len(tokens))

    @routes.post("/detokenize", openapi_extra=describe(request=DetokenizeRequest, reply=Detokenized))
    async def detokenize(http: Request) -> Response:
        """The text of token ids, with the special ones unless they are skipped."""
        request, body_bytes = await read_request(http, DetokenizeRequest)
        model = await find_served_model(request.model, answerer.get_model)

        def work() -> Detokenized:
            check_in_vocabulary(max(request.tokens, default=0), model, "tokens")
            # The tokenizer's batch call releases the GIL, which its `decode` does not.
            texts = model.tokenizer.decode_batch([request.tokens], skip_special_tokens=request.skip_special_tokens)
            return Detokenized(prompt=texts[0])

        return await respond(http, work, body_bytes)

    return routes


def _tokenize_text(text: str, request: TokenizeRequest, model: ServedModel) -> list[int]:
    refuse_if_far_too_long(text, model, max_model_len=None, param="prompt")
    return model.encode([text], add_special_tokens=request.add_special_tokens is not False)[0]


def _chat_request(request: TokenizeRequest) -> ChatRequest:
    if request.prompt is not None or request.messages is None:
        raise invalid("prompt", "give either this or messages")
    # Every `tool_choice` except "none" gives the same prompt as "required", and "required" works with any model.
    offers_tools = bool(request.tools) and request.tool_choice != "none"
    return ChatRequest(
        messages=request.messages,
        tools=request.tools,
        tool_choice="required" if offers_tools else "none",
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        chat_template_kwargs=request.chat_template_kwargs,
        mm_processor_kwargs=request.mm_processor_kwargs,
        reasoning_effort=request.reasoning_effort,
        add_special_tokens=bool(request.add_special_tokens),
    )


def _token_strs(tokens: list[int], model: ServedModel) -> list[str | None]:
    """Returns each token as the vocabulary spells it."""
    spellings = {token: model.tokenizer.id_to_token(token) for token in set(tokens)}
    # A comprehension lets the event loop get the GIL in between, which `map` would not.
    return [spellings[token] for token in tokens]
