"""The routes that create, retrieve and delete responses."""

import re
import uuid

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Send

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.api.answering.answer import Answerer
from pdserve.router.api.errors import ApiError, unsupported
from pdserve.router.api.guards.key_guard import caller_of
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.parsing.body import check_structure, count_parsed_bytes, read_request
from pdserve.router.api.protocols.responses.as_chat import chat_request, input_items, rename_field_in_error
from pdserve.router.api.protocols.responses.reply import Reply
from pdserve.router.api.protocols.responses.schema import (
    ConversationItem,
    DeletedResponse,
    ResponseEvent,
    ResponseObject,
    ResponseRequest,
)
from pdserve.router.api.sending.connection import ConnectedResponse
from pdserve.router.api.service.openapi import describe
from pdserve.router.text.threads import run_off_loop

_FORMAT_VERSION = 1
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")


class StoredResponse(msgspec.Struct):
    version: int
    response: msgspec.Raw
    # The whole conversation so far, so that it can be continued after earlier responses have expired.
    items: msgspec.Raw


def response_routes(answerer: Answerer, accounts: Accounts) -> APIRouter:
    routes = APIRouter()

    async def load(http: Request, response_id: str) -> StoredResponse | None:
        if not _RESPONSE_ID.fullmatch(response_id):
            return None
        value = await accounts.load(caller_of(http).digest, response_id)
        if value is None:
            return None
        try:
            stored = msgspec.json.decode(value, type=StoredResponse)
        except msgspec.DecodeError:
            return None
        return stored if stored.version == _FORMAT_VERSION else None

    async def load_history(http: Request, response_id: str | None) -> bytes:
        """Returns the JSON of the conversation's items up to that response."""
        if not response_id:
            return b"[]"
        stored = await load(http, response_id)
        if stored is None:
            raise _not_found(response_id, param="previous_response_id", code="previous_response_not_found")
        return bytes(stored.items)

    @routes.post(
        "/responses", openapi_extra=describe(request=ResponseRequest, reply=ResponseObject, event=ResponseEvent)
    )
    async def create_response(http: Request) -> Response:
        """Writes the next turn of a conversation, which may go on from a stored response."""
        request, body_bytes = await read_request(http, ResponseRequest)
        caller = caller_of(http)
        response_id = f"resp_{uuid.uuid4().hex}"
        history_json = await load_history(http, request.previous_response_id)
        total_bytes = body_bytes + len(history_json)
        if total_bytes > MAX_BODY_BYTES:
            message = f"the conversation is over the limit of {MAX_BODY_BYTES} bytes"
            raise ApiError(413, message, param="previous_response_id", code="request_too_large")
        caller.memory.reserve(len(history_json) + count_parsed_bytes(history_json))
        history = await run_off_loop(lambda: _parse_history(history_json), len(history_json))
        chat = await run_off_loop(lambda: chat_request(request, history), total_bytes)

        async def save(response: ResponseObject) -> None:
            if not request.store:
                return
            output_items = msgspec.convert(response.output, list[ConversationItem])
            stored = StoredResponse(
                version=_FORMAT_VERSION,
                response=msgspec.Raw(msgspec.json.encode(response)),
                items=msgspec.Raw(msgspec.json.encode([*history, *input_items(request), *output_items])),
            )
            await accounts.save(caller.digest, response_id, msgspec.json.encode(stored))

        async def respond(send: Send) -> None:
            try:
                async with answerer.start(chat, http, request_id=response_id, body_bytes=total_bytes) as answer:
                    reply = Reply(request, answer, response_id=response_id, save=save)
                    if request.stream:
                        await reply.send_stream(send)
                    else:
                        await reply.send_whole(send)
            except ApiError as error:
                rename_field_in_error(error)
                raise

        return ConnectedResponse(respond)

    @routes.get("/responses/{response_id}", openapi_extra=describe(reply=ResponseObject))
    async def retrieve_response(http: Request, response_id: str) -> Response:
        """A response that the same key has stored."""
        if http.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response cannot be streamed again")
        stored = await load(http, response_id)
        if stored is None:
            raise _not_found(response_id)
        caller_of(http).memory.reserve(len(stored.response))
        return Response(bytes(stored.response), media_type="application/json")

    @routes.delete("/responses/{response_id}", openapi_extra=describe(reply=DeletedResponse))
    async def delete_response(http: Request, response_id: str) -> Response:
        """Deletes a stored response. Those that went on from it keep their own copy of the conversation."""
        if not _RESPONSE_ID.fullmatch(response_id) or not await accounts.delete(caller_of(http).digest, response_id):
            raise _not_found(response_id)
        return Response(msgspec.json.encode(DeletedResponse(response_id)), media_type="application/json")

    return routes


def _parse_history(history: bytes) -> list[ConversationItem]:
    # Over many turns, a conversation could outgrow the limits that each single body was checked against.
    check_structure(history, "previous_response_id")
    return msgspec.json.decode(history, type=list[ConversationItem])


def _not_found(response_id: str, param: str | None = None, code: str = "response_not_found") -> ApiError:
    message = f"this router finds no response {response_id[:100]!r} for this key; it may have expired or been deleted"
    return ApiError(404, message, param=param, code=code)
