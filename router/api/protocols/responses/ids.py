"""The ids of responses and of their output items.

An item's id contains its response's, so a reference to the item is found without an index of items.
"""

import re
import uuid

_ITEM_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]{2,3}_(?P<response>[0-9a-f]{32})[0-9a-f]{8}")


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def is_response_id(text: str) -> bool:
    return _RESPONSE_ID.fullmatch(text) is not None


def item_id(response_id: str, item_type: str, *, index: int) -> str:
    return f"{_ITEM_PREFIXES[item_type]}_{response_id.removeprefix('resp_')}{index:08x}"


def response_id_of(item_id: str) -> str | None:
    """Returns the id of the response that wrote an item, or None if the item's id is not one of ours."""
    match = _ITEM_ID.fullmatch(item_id)
    return f"resp_{match['response']}" if match else None
