"""The routes that make, read and delete responses."""

import re
import uuid

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Send

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.api.answering.answer import Answerer
from pdserve.router.api.errors import ApiError, unsupported
from pdserve.router.api.guards.caller import caller_of
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.parsing.body import check_structure, count_parsed_bytes, read_request
from pdserve.router.api.protocols.responses.as_chat import chat_request, input_items, name_own_field
from pdserve.router.api.protocols.responses.reply import Reply
from pdserve.router.api.protocols.responses.schema import (
    DeletedResponse,
    Item,
    ResponseEvent,
    ResponseObject,
    ResponseRequest,
)
from pdserve.router.api.sending.connection import ConnectedResponse
from pdserve.router.api.service.openapi import describe
from pdserve.router.api.threads import off_loop

_FORMAT_VERSION = 1
_ID = re.compile(r"resp_[0-9a-f]{32}")


class Stored(msgspec.Struct):
    version: int
    response: msgspec.Raw
    items: msgspec.Raw  # the whole conversation, so that it can go on when earlier responses have expired


def response_routes(answerer: Answerer, accounts: Accounts) -> APIRouter:
    routes = APIRouter()

    async def load(http: Request, response_id: str) -> Stored | None:
        value = await accounts.load(caller_of(http).digest, response_id) if _ID.fullmatch(response_id) else None
        try:
            stored = msgspec.json.decode(value or b"", type=Stored)
        except msgspec.DecodeError:
            return None
        return stored if stored.version == _FORMAT_VERSION else None

    async def load_earlier(http: Request, response_id: str | None) -> bytes:
        if not response_id:
            return b"[]"
        if (stored := await load(http, response_id)) is None:
            raise _not_found(response_id, "previous_response_id", "previous_response_not_found")
        return bytes(stored.items)

    @routes.post("/responses", openapi_extra=describe(ResponseRequest, ResponseObject, ResponseEvent))
    async def create_response(http: Request) -> Response:
        """Writes the next turn of a conversation, which may go on from a stored response."""
        request, body_bytes = await read_request(http, ResponseRequest)
        response_id = f"resp_{uuid.uuid4().hex}"
        history = await load_earlier(http, request.previous_response_id)
        if (size_bytes := body_bytes + len(history)) > MAX_BODY_BYTES:
            message = f"the conversation is over the limit of {MAX_BODY_BYTES} bytes"
            raise ApiError(413, message, param="previous_response_id", code="request_too_large")
        caller_of(http).memory.take(len(history) + count_parsed_bytes(history))
        earlier = await off_loop(lambda: _read_conversation(history), len(history))
        chat = await off_loop(lambda: chat_request(request, earlier), size_bytes)

        async def keep(response: ResponseObject) -> None:
            if request.store:
                items = [*earlier, *input_items(request), *msgspec.convert(response.output, list[Item])]
                stored = Stored(
                    _FORMAT_VERSION, *(msgspec.Raw(msgspec.json.encode(each)) for each in (response, items))
                )
                await accounts.save(caller_of(http).digest, response_id, msgspec.json.encode(stored))

        async def respond(send: Send) -> None:
            try:
                async with answerer.start(chat, http, request_id=response_id, body_bytes=size_bytes) as answer:
                    reply = Reply(request, answer, response_id, keep)
                    await (reply.send_stream if request.stream else reply.send_whole)(send)
            except ApiError as error:
                name_own_field(error)
                raise

        return ConnectedResponse(respond)

    @routes.get("/responses/{response_id}", openapi_extra=describe(reply=ResponseObject))
    async def retrieve_response(http: Request, response_id: str) -> Response:
        """A response that the same key has stored."""
        if http.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response cannot be streamed again")
        if (stored := await load(http, response_id)) is None:
            raise _not_found(response_id)
        caller_of(http).memory.take(len(stored.response))
        return Response(bytes(stored.response), media_type="application/json")

    @routes.delete("/responses/{response_id}", openapi_extra=describe(reply=DeletedResponse))
    async def delete_response(http: Request, response_id: str) -> Response:
        """Deletes a stored response. Those that went on from it keep their own copy of the conversation."""
        if not _ID.fullmatch(response_id) or not await accounts.delete(caller_of(http).digest, response_id):
            raise _not_found(response_id)
        return Response(msgspec.json.encode(DeletedResponse(response_id)), media_type="application/json")

    return routes


def _read_conversation(history: bytes) -> list[Item]:
    check_structure(history, "previous_response_id")  # Turn by turn it could outgrow what one body may have.
    return msgspec.json.decode(history, type=list[Item])


def _not_found(response_id: str, param: str | None = None, code: str = "response_not_found") -> ApiError:
    message = f"this router finds no response {response_id[:100]!r} for this key; it may have expired or been deleted"
    return ApiError(404, message, param=param, code=code)
