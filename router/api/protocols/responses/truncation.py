"""Drops the oldest turns of a conversation that is too long for the context, for `truncation: "auto"`."""

from functools import partial

import msgspec

from pdserve.router.api.answering.answer import Answerer, find_served_model, work_of
from pdserve.router.api.answering.prompts import prompts_for
from pdserve.router.api.errors import ApiError
from pdserve.router.api.media.loader import LoadedMedia
from pdserve.router.api.parsing.schema import ChatRequest, Message
from pdserve.router.text.threads import run_off_loop

# The share of the context that is freed for an answer that has no token limit.
_ANSWER_SHARE = 0.25


async def truncate_to_fit(
    chat: ChatRequest, answerer: Answerer, loaded: LoadedMedia, *, size_bytes: int
) -> ChatRequest:
    """Returns the longest conversation that leaves room for the answer, or the shortest if none does."""
    model = await find_served_model(chat.model, answerer.get_model)
    max_model_len = await answerer.cluster.max_model_len(model.key)
    _, max_tokens = chat.token_limit
    max_prompt_tokens = max_model_len - (max_tokens or int(max_model_len * _ANSWER_SHARE))

    def fits(cut: int) -> bool:
        try:
            prompts = prompts_for(_cut_at(chat, cut), model, max_model_len, loaded)
        except ApiError as error:
            if error.code == "context_length_exceeded":
                return False
            raise
        return prompts.media.count_positions(len(prompts.tokens[0])) <= max_prompt_tokens

    cuts = await run_off_loop(lambda: _cuts(chat.messages), size_bytes)
    if not cuts:
        return chat
    # This is a bisection. Each try is a job of its own, so that other requests get their turn in between.
    low = 0
    high = len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await run_off_loop(partial(fits, cuts[middle]), size_bytes + work_of(loaded)):
            high = middle
        else:
            low = middle + 1
    return _cut_at(chat, cuts[low])


def _cuts(messages: list[Message]) -> list[int]:
    """Returns the indexes from which the conversation can go on, with no tool's result parted from its call.

    Templates want a user's turn first. An agent can also fill the context after its last one, with calls alone.
    """
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    after_last_user = range(users[-1] + 1 if users else 0, len(messages))
    starts = users + [index for index in after_last_user if messages[index].role == "assistant"]
    parting = _cuts_that_part_a_call(messages)
    return [index for index in starts if index not in parting]


def _cuts_that_part_a_call(messages: list[Message]) -> set[int]:
    """A user or the assistant may take a turn while a call still waits for its result."""
    call_indexes: dict[str | None, int] = {}  # By the call's id. If an id is used again, the latest call has it.
    result_indexes: dict[int, int] = {}  # The last result for a message's calls, by that message's index.
    parting = set()
    for index, message in enumerate(messages):
        for call in message.tool_calls or ():
            call_indexes[call.id] = index
        if message.role == "tool" and message.tool_call_id in call_indexes:
            result_indexes[call_indexes[message.tool_call_id]] = index
    last_awaited = -1
    for index in range(len(messages)):
        if index <= last_awaited:
            parting.add(index)
        last_awaited = max(last_awaited, result_indexes.get(index, -1))
    return parting


def _cut_at(chat: ChatRequest, cut: int) -> ChatRequest:
    """Drops the messages before `cut`, except for the system turn and the user's last turn."""
    before = chat.messages[:cut]
    rest = chat.messages[cut:]
    kept = [message for message in before[:1] if message.role in ("system", "developer")]
    if rest[0].role != "user":
        kept += [message for message in before if message.role == "user"][-1:]
    return msgspec.structs.replace(chat, messages=kept + rest)
