"""The routes for completions and chat completions."""

import uuid
from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from pdserve.router.api.answering.answer import Answer, Answerer
from pdserve.router.api.parsing.body import read_request
from pdserve.router.api.parsing.schema import ChatRequest, CompletionRequest
from pdserve.router.api.protocols.openai.chat import ChatLayout
from pdserve.router.api.protocols.openai.completions import CompletionLayout
from pdserve.router.api.protocols.openai.layout import Layout, RequestT
from pdserve.router.api.protocols.openai.reply import send_stream, send_whole
from pdserve.router.api.protocols.openai.schema import ChatCompletion, Completion
from pdserve.router.api.sending.connection import ConnectedResponse
from pdserve.router.api.service.openapi import describe


def completion_routes(answerer: Answerer) -> APIRouter:
    routes = APIRouter()

    @routes.post("/completions", openapi_extra=describe(request=CompletionRequest, reply=Completion, event=Completion))
    async def create_completion(http: Request) -> Response:
        """Continues each prompt `n` times."""
        return await _serve(answerer, http, schema=CompletionRequest, make_layout=CompletionLayout, id_prefix="cmpl")

    @routes.post(
        "/chat/completions", openapi_extra=describe(request=ChatRequest, reply=ChatCompletion, event=ChatCompletion)
    )
    async def create_chat_completion(http: Request) -> Response:
        """Writes the next turn of a conversation."""
        return await _serve(answerer, http, schema=ChatRequest, make_layout=ChatLayout, id_prefix="chatcmpl")

    return routes


async def _serve(
    answerer: Answerer,
    http: Request,
    *,
    schema: type[RequestT],
    make_layout: Callable[[RequestT, Answer, str], Layout[RequestT]],
    id_prefix: str,
) -> Response:
    request, body_bytes = await read_request(http, schema)
    response_id = f"{id_prefix}-{uuid.uuid4().hex}"

    # All further waiting happens in `respond`, where a disconnect cancels it.
    async def respond(send: Send) -> None:
        async with answerer.start(request, http, request_id=response_id, body_bytes=body_bytes) as answer:
            layout = make_layout(request, answer, response_id)
            if request.stream:
                await send_stream(send, layout)
            else:
                await send_whole(send, layout)

    return ConnectedResponse(respond)
