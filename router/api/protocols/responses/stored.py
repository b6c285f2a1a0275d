"""Saves a caller's responses, and reads the earlier turns that a request refers to."""

from dataclasses import dataclass

import msgspec

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.api.errors import ApiError, invalid
from pdserve.router.api.guards.key_guard import Caller
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.parsing.body import check_structure, count_parsed_bytes
from pdserve.router.api.protocols.responses.ids import is_response_id, response_id_of
from pdserve.router.api.protocols.responses.output import without_logprobs
from pdserve.router.api.protocols.responses.schema import ConversationItem, ResponseObject, ResponseRequest
from pdserve.router.text.threads import run_off_loop

# The limits on what is read in order to find one request's references. One conversation needs only its last response.
MAX_REFERENCED_RESPONSES = 256
MAX_REFERENCED_BYTES = 32 * 2**20

_FORMAT_VERSION = 1


class _StoredResponse(msgspec.Struct):
    version: int
    response: msgspec.Raw
    # The whole conversation so far, so that it can be continued after earlier responses have expired. An item has an
    # id only if it is a response's output.
    items: msgspec.Raw


@dataclass(frozen=True, slots=True)
class Conversation:
    history: list[ConversationItem]  # The items up to the previous response.
    inputs: list[ConversationItem]  # The request's own items, with each reference replaced by its item.
    size_bytes: int  # The size of the request's body, and of all that it refers to.


class StoredResponses:
    """The responses of one request's API key. Those of other keys cannot be reached through it."""

    def __init__(self, accounts: Accounts, caller: Caller) -> None:
        self._accounts = accounts
        self._caller = caller

    async def save(self, response: ResponseObject, conversation: Conversation) -> None:
        # Logprobs can be hundreds of times the size of their text, and would push the key's other responses out.
        output = [without_logprobs(item) for item in response.output]
        items = [*conversation.history, *conversation.inputs, *msgspec.convert(output, list[ConversationItem])]
        stored = _StoredResponse(
            version=_FORMAT_VERSION,
            response=msgspec.Raw(msgspec.json.encode(msgspec.structs.replace(response, output=output))),
            items=msgspec.Raw(msgspec.json.encode(items)),
        )
        await self._accounts.save(self._caller.digest, response.id, msgspec.json.encode(stored))

    async def response_json(self, response_id: str) -> bytes:
        stored = await self._load(response_id)
        if stored is None:
            raise _not_found("response", response_id, code="response_not_found")
        self._caller.memory.reserve(len(stored.response))
        return bytes(stored.response)

    async def delete(self, response_id: str) -> None:
        if not is_response_id(response_id) or not await self._accounts.delete(self._caller.digest, response_id):
            raise _not_found("response", response_id, code="response_not_found")

    async def conversation_of(self, request: ResponseRequest, body_bytes: int) -> Conversation:
        size_bytes = body_bytes
        history: list[ConversationItem] = []
        if previous_id := request.previous_response_id:
            param = "previous_response_id"
            stored = await self._load(previous_id)
            if stored is None:
                raise _not_found("response", previous_id, param=param, code="previous_response_not_found")
            size_bytes += len(stored.items)
            _check_size(size_bytes, param)
            history = await self._parse_items(stored, param)
        if isinstance(request.input, str):
            inputs = [ConversationItem(role="user", content=request.input)]
            return Conversation(history=history, inputs=inputs, size_bytes=size_bytes)

        referenced = await self._find_references(request.input, history)
        inputs = []
        for index, item in enumerate(request.input):
            if index in referenced:
                # A few bytes can refer to a large item, and can do so many times.
                item_bytes = len(msgspec.json.encode(referenced[index]))
                size_bytes += item_bytes
                _check_size(size_bytes, "input")
                self._caller.memory.reserve(item_bytes)
                inputs.append(referenced[index])
            else:
                # The client may have edited this item, so a later reference to its id must not find this copy.
                inputs.append(msgspec.structs.replace(item, id=None))
        return Conversation(history=history, inputs=inputs, size_bytes=size_bytes)

    async def _find_references(
        self, inputs: list[ConversationItem], history: list[ConversationItem]
    ) -> dict[int, ConversationItem]:
        """Returns the item that each reference stands for, by the reference's index."""
        known = _by_id(history)
        referenced = {}
        num_responses = 0
        read_bytes = 0
        # The last reference comes first. Its response has a copy of the items before it, even of those whose own
        # responses have expired.
        for index, item in reversed(list(enumerate(inputs))):
            if not item.is_reference:
                continue
            param = f"input[{index}].id"
            if item.id is None:
                raise invalid(param, "this field is required")
            if item.id not in known and (stored := await self._load(response_id_of(item.id))):
                num_responses += 1
                read_bytes += len(stored.response) + len(stored.items)
                if num_responses > MAX_REFERENCED_RESPONSES or read_bytes > MAX_REFERENCED_BYTES:
                    limits = f"{MAX_REFERENCED_RESPONSES} separate conversations of {MAX_REFERENCED_BYTES} bytes in all"
                    raise invalid("input", f"its references may lead to at most {limits}; send the items themselves")
                known |= _by_id(await self._parse_items(stored, param))
            if item.id not in known:
                raise _not_found("item", item.id, param=param, code="item_not_found")
            referenced[index] = known[item.id]
        return referenced

    async def _load(self, response_id: str | None) -> _StoredResponse | None:
        if response_id is None or not is_response_id(response_id):
            return None
        value = await self._accounts.load(self._caller.digest, response_id)
        if value is None:
            return None
        try:
            stored = msgspec.json.decode(value, type=_StoredResponse)
        except msgspec.DecodeError:
            return None
        return stored if stored.version == _FORMAT_VERSION else None

    async def _parse_items(self, stored: _StoredResponse, param: str) -> list[ConversationItem]:
        items_json = bytes(stored.items)
        self._caller.memory.reserve(len(items_json) + count_parsed_bytes(items_json))

        def parse() -> list[ConversationItem]:
            # Over many turns, a conversation could outgrow the limits that each single body was checked against.
            check_structure(items_json, param)
            return msgspec.json.decode(items_json, type=list[ConversationItem])

        return await run_off_loop(parse, len(items_json))


def _by_id(items: list[ConversationItem]) -> dict[str, ConversationItem]:
    return {item.id: item for item in items if item.id}


def _check_size(size_bytes: int, param: str) -> None:
    if size_bytes > MAX_BODY_BYTES:
        message = f"the conversation is over the limit of {MAX_BODY_BYTES} bytes"
        raise ApiError(413, message, param=param, code="request_too_large")


def _not_found(kind: str, missing_id: str, *, code: str, param: str | None = None) -> ApiError:
    message = f"this router finds no {kind} {missing_id[:100]!r} for this key; it may have expired or been deleted"
    return ApiError(404, message, param=param, code=code)
