"""The routes that generate text, and the way of a request through them."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from router.api.body import parse_body, read_body
from router.api.choice import Choice
from router.api.connection import ConnectedResponse
from router.api.errors import invalid
from router.api.limits import MAX_CHOICE_TOKENS, MAX_CHOICES
from router.api.models import ModelSource, check_model_name
from router.api.prompts import chat_prompts, check_in_vocabulary, completion_prompts
from router.api.reply import send_stream, send_whole
from router.api.schema import ChatRequest, CompletionRequest, GenerationFields
from router.api.sequences import sequences_for
from router.api.shapes import ChatShape, CompletionShape, Shape
from router.generation import Cluster, Origin
from router.text.model import ServedModel
from router.text.output import OutputText

Fields = TypeVar("Fields", bound=GenerationFields)


def completion_routes(cluster: Cluster, get_model: ModelSource) -> APIRouter:
    routes = APIRouter()

    async def serve(
        http: Request,
        schema: type[Fields],
        tokenize: Callable[[Fields, ServedModel, int], Awaitable[list[list[int]]]],
        shape: type[Shape],
    ) -> Response:
        body = await read_body(http)
        request, body_bytes = parse_body(body, schema), len(body)

        # Every wait is in here, where a disconnect cancels it.
        async def respond(send: Send) -> None:
            model = await get_model(request.model)
            check_model_name(request.model, model)
            check_in_vocabulary(max(request.stop_token_ids, default=0), model, "stop_token_ids")
            prompts = await tokenize(request, model, body_bytes)
            layout = shape(request, model.name)
            origin = Origin(layout.id, model.name, model.key, http.headers.get("traceparent", ""))
            await _generate(send, cluster, model, request, prompts, layout, origin)

        return ConnectedResponse(respond)

    @routes.post("/completions")
    async def create_completion(http: Request) -> Response:
        return await serve(http, CompletionRequest, completion_prompts, CompletionShape)

    @routes.post("/chat/completions")
    async def create_chat_completion(http: Request) -> Response:
        return await serve(http, ChatRequest, chat_prompts, ChatShape)

    return routes


async def _generate(
    send: Send,
    cluster: Cluster,
    model: ServedModel,
    request: GenerationFields,
    prompts: list[list[int]],
    shape: Shape,
    origin: Origin,
) -> None:
    if len(prompts) * request.n > MAX_CHOICES:
        raise invalid("n", f"{request.n} choices for each of {len(prompts)} prompts are more than {MAX_CHOICES}")
    if request.n > 1 and (tokens := sum(map(len, prompts))) * request.n > MAX_CHOICE_TOKENS:
        raise invalid("n", f"{request.n} choices times {tokens} prompt tokens are more than {MAX_CHOICE_TOKENS}")
    max_model_len = await cluster.max_model_len(model.key)
    sequences = [each for prompt in prompts for each in sequences_for(request, prompt, model, max_model_len, origin)]
    generations = cluster.start(sequences)
    try:
        choices = []
        for index, (sequence, generation) in enumerate(zip(sequences, generations, strict=True)):
            prompt = sequence.prompt
            output = OutputText(
                model, prompt, stops=request.stop_strings, skip_special_tokens=request.skip_special_tokens
            )
            choices.append(Choice(index, prompt, generation, output))
        await (send_stream if request.stream else send_whole)(send, shape, choices)
    finally:
        for generation in reversed(generations):  # The end of a first choice would start those that wait for it.
            generation.close()
