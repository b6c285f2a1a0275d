"""The routes that create a message and count a request's tokens."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Send

from pdserve.router.api.answering.answer import Answerer, find_served_model
from pdserve.router.api.errors import ApiError
from pdserve.router.api.parsing.body import read_request
from pdserve.router.api.protocols.anthropic.as_chat import CLIENT_FIELD_NAMES, chat_request
from pdserve.router.api.protocols.anthropic.reply import MessageReply
from pdserve.router.api.protocols.anthropic.schema import (
    CountTokensRequest,
    MessageEvent,
    MessageObject,
    MessagesRequest,
    TokenCountReply,
)
from pdserve.router.api.sending.connection import ConnectedResponse
from pdserve.router.api.service.openapi import describe
from pdserve.router.text.threads import run_off_loop


def message_routes(answerer: Answerer) -> APIRouter:
    routes = APIRouter()

    @routes.post("/messages", openapi_extra=describe(request=MessagesRequest, reply=MessageObject, event=MessageEvent))
    async def create_message(http: Request) -> Response:
        """Writes the next turn of a conversation, in Anthropic's format."""
        request, body_bytes = await read_request(http, MessagesRequest)
        message_id = f"msg_{uuid.uuid4().hex}"

        # All further waiting happens in `respond`, where a disconnect cancels it.
        async def respond(send: Send) -> None:
            model = await find_served_model(request.model, answerer.get_model)
            chat = await run_off_loop(lambda: chat_request(request, model), body_bytes)
            with _client_field_names():
                async with answerer.start(chat, http, request_id=message_id, body_bytes=body_bytes) as answer:
                    reply = MessageReply(request, answer, message_id=message_id)
                    await (reply.send_stream(send) if request.stream else reply.send_whole(send))

        return ConnectedResponse(respond)

    @routes.post("/messages/count_tokens", openapi_extra=describe(request=CountTokensRequest, reply=TokenCountReply))
    async def count_tokens(http: Request) -> Response:
        """The number of tokens that the same request to `/v1/messages` would be prompted with."""
        request, body_bytes = await read_request(http, CountTokensRequest)
        model = await find_served_model(request.model, answerer.get_model)
        with _client_field_names():
            chat = await run_off_loop(lambda: chat_request(request, model), body_bytes)
            prompts = await answerer.tokenize(chat, http, model, body_bytes)
        reply = TokenCountReply(input_tokens=len(prompts.tokens[0]))
        return Response(msgspec.json.encode(reply), media_type="application/json")

    return routes


@contextmanager
def _client_field_names() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        error.rename_param(CLIENT_FIELD_NAMES)
        raise
