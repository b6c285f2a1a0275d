"""Saves a caller's responses, and reads the earlier turns that a request refers to."""

from dataclasses import dataclass
from functools import partial

import msgspec

from pdserve.router.accounts.accounts import Accounts
from pdserve.router.api.errors import ApiError, invalid
from pdserve.router.api.guards.key_guard import Caller
from pdserve.router.api.limits import MAX_BODY_BYTES
from pdserve.router.api.media.attachments import Splitter
from pdserve.router.api.parsing.body import check_structure, count_parsed_bytes
from pdserve.router.api.protocols.responses.ids import is_response_id, response_id_of
from pdserve.router.api.protocols.responses.output import without_logprobs
from pdserve.router.api.protocols.responses.schema import ConversationItem, ResponseObject, ResponseRequest
from pdserve.router.text.threads import run_off_loop

# The limits on what is read in order to find one request's references. One conversation needs only its last response.
MAX_REFERENCED_RESPONSES = 256
MAX_REFERENCED_BYTES = 32 * 2**20
# The base64 in one stored conversation. Each of its responses has a copy, and a store keeps 64 MiB in memory.
MAX_STORED_MEDIA_BYTES = 16 * 2**20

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
    size_bytes: int  # The size of the request's body, and of all that it refers to, without attachments.


class StoredResponses:
    """The responses of one request's API key. Those of other keys cannot be reached through it."""

    def __init__(self, accounts: Accounts, caller: Caller) -> None:
        self._accounts = accounts
        self._caller = caller

    async def save(self, response: ResponseObject, conversation: Conversation) -> None:
        # Logprobs can be hundreds of times the size of their text, and would push the key's other responses out.
        output = [without_logprobs(item) for item in response.output]
        items = [*conversation.history, *conversation.inputs, *msgspec.convert(output, list[ConversationItem])]
        items_json = msgspec.json.encode(items)
        if attachments := self._caller.attachments:
            work_bytes = len(items_json) + attachments.count_text_bytes(items_json)
            items_json = await run_off_loop(partial(attachments.put_back, items_json), work_bytes)
        stored = _StoredResponse(
            version=_FORMAT_VERSION,
            response=msgspec.Raw(msgspec.json.encode(msgspec.structs.replace(response, output=output))),
            items=msgspec.Raw(items_json),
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
        conversation = await self._read_conversation(request, body_bytes)
        if request.store and self._caller.attachments:
            await run_off_loop(partial(self._check_storable, conversation), conversation.size_bytes)
        return conversation

    def _check_storable(self, conversation: Conversation) -> None:
        items_json = msgspec.json.encode([*conversation.history, *conversation.inputs])
        if self._caller.attachments.count_text_bytes(items_json) > MAX_STORED_MEDIA_BYTES:
            message = (
                f"a stored conversation may have {MAX_STORED_MEDIA_BYTES} bytes of base64; "
                "set store to false, or give images and videos by URL"
            )
            raise ApiError(413, message, param="store", code="request_too_large")

    async def _read_conversation(self, request: ResponseRequest, body_bytes: int) -> Conversation:
        size_bytes = body_bytes
        history: list[ConversationItem] = []
        if previous_id := request.previous_response_id:
            param = "previous_response_id"
            stored = await self._load(previous_id)
            if stored is None:
                raise _not_found("response", previous_id, param=param, code="previous_response_not_found")
            history, history_bytes = await self._parse_items(stored, param)
            size_bytes += history_bytes
            _check_size(size_bytes, param)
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
                items, _ = await self._parse_items(stored, param)
                known |= _by_id(items)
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

    async def _parse_items(self, stored: _StoredResponse, param: str) -> tuple[list[ConversationItem], int]:
        """Returns the items, and their size without the base64, which joins the caller's attachments."""
        self._caller.memory.reserve(len(stored.items))
        splitter = Splitter(self._caller.attachments)
        await run_off_loop(lambda: splitter.feed(bytes(stored.items)), len(stored.items))
        items_json = splitter.text
        self._caller.memory.reserve(count_parsed_bytes(items_json))

        def parse() -> list[ConversationItem]:
            # Over many turns, a conversation could outgrow the limits that each single body was checked against.
            check_structure(items_json, param)
            return msgspec.json.decode(items_json, type=list[ConversationItem])

        return await run_off_loop(parse, len(items_json)), len(items_json)


def _by_id(items: list[ConversationItem]) -> dict[str, ConversationItem]:
    return {item.id: item for item in items if item.id}


def _check_size(size_bytes: int, param: str) -> None:
    if size_bytes > MAX_BODY_BYTES:
        message = f"the conversation is over the limit of {MAX_BODY_BYTES} bytes"
        raise ApiError(413, message, param=param, code="request_too_large")


def _not_found(kind: str, missing_id: str, *, code: str, param: str | None = None) -> ApiError:
    message = f"this router finds no {kind} {missing_id[:100]!r} for this key; it may have expired or been deleted"
    return ApiError(404, message, param=param, code=code)
