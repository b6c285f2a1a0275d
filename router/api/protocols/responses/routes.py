"""The routes that create, retrieve and delete responses."""

from contextlib import AsyncExitStack

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Send

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.api.answering.answer import Answer, Answerer, find_served_model
from pdserve.router.api.errors import ApiError, unsupported
from pdserve.router.api.guards.key_guard import caller_of
from pdserve.router.api.media.loader import LoadedMedia
from pdserve.router.api.parsing.body import read_request
from pdserve.router.api.parsing.schema import ChatRequest
from pdserve.router.api.protocols.responses.as_chat import RESPONSES_FIELD_NAMES, chat_request
from pdserve.router.api.protocols.responses.ids import new_response_id
from pdserve.router.api.protocols.responses.reply import Reply
from pdserve.router.api.protocols.responses.schema import (
    DeletedResponse,
    ResponseEvent,
    ResponseObject,
    ResponseRequest,
)
from pdserve.router.api.protocols.responses.stored import StoredResponses
from pdserve.router.api.protocols.responses.tools import Toolset
from pdserve.router.api.protocols.responses.truncation import truncate_to_fit
from pdserve.router.api.sending.connection import ConnectedResponse
from pdserve.router.api.service.openapi import describe
from pdserve.router.text.threads import run_off_loop


def response_routes(answerer: Answerer, accounts: Accounts) -> APIRouter:
    routes = APIRouter()

    @routes.post(
        "/responses", openapi_extra=describe(request=ResponseRequest, reply=ResponseObject, event=ResponseEvent)
    )
    async def create_response(http: Request) -> Response:
        """Writes the next turn of a conversation, which may go on from a stored response."""
        request, body_bytes = await read_request(http, ResponseRequest)
        response_id = new_response_id()
        stored = StoredResponses(accounts, caller_of(http))
        conversation = await stored.conversation_of(request, body_bytes)
        size_bytes = conversation.size_bytes
        toolset = await run_off_loop(lambda: Toolset(request), body_bytes)
        chat = await run_off_loop(
            lambda: chat_request(request, toolset, history=conversation.history, inputs=conversation.inputs), size_bytes
        )

        async def save(response: ResponseObject) -> None:
            if request.store:
                await stored.save(response, conversation)

        async def start(stack: AsyncExitStack, chat: ChatRequest, loaded: LoadedMedia) -> Answer:
            starting = answerer.start(chat, http, request_id=response_id, body_bytes=size_bytes, loaded=loaded)
            return await stack.enter_async_context(starting)

        async def start_or_truncate(stack: AsyncExitStack) -> Answer:
            model = await find_served_model(chat.model, answerer.get_model)
            loaded = await answerer.load_media(chat, http, model, size_bytes)
            # Most conversations fit, and trying first saves tokenizing those twice.
            try:
                return await start(stack, chat, loaded)
            except ApiError as error:
                if request.truncation != "auto" or error.code != "context_length_exceeded":
                    raise
            return await start(stack, await truncate_to_fit(chat, answerer, loaded, size_bytes=size_bytes), loaded)

        async def respond(send: Send) -> None:
            try:
                async with AsyncExitStack() as stack:
                    answer = await start_or_truncate(stack)
                    reply = Reply(request, answer, toolset=toolset, response_id=response_id, save=save)
                    if request.stream:
                        await reply.send_stream(send)
                    else:
                        await reply.send_whole(send)
            except ApiError as error:
                error.rename_param(RESPONSES_FIELD_NAMES)
                raise

        return ConnectedResponse(respond)

    @routes.get("/responses/{response_id}", openapi_extra=describe(reply=ResponseObject))
    async def retrieve_response(http: Request, response_id: str) -> Response:
        """A response that the same key has stored."""
        if http.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response cannot be streamed again")
        response = await StoredResponses(accounts, caller_of(http)).response_json(response_id)
        return Response(response, media_type="application/json")

    @routes.delete("/responses/{response_id}", openapi_extra=describe(reply=DeletedResponse))
    async def delete_response(http: Request, response_id: str) -> Response:
        """Deletes a stored response. Those that went on from it keep their own copy of the conversation."""
        await StoredResponses(accounts, caller_of(http)).delete(response_id)
        return Response(msgspec.json.encode(DeletedResponse(response_id)), media_type="application/json")

    return routes
