"""GPT-OSS's Harmony: an answer is a row of messages, and each one's header says what it is.

The channel `analysis` holds reasoning, a message with a recipient (`to=functions.NAME`) is a call, and all others are
text. The prompt has already written the first message's `<|start|>assistant`.
"""

import re
from collections import OrderedDict
from collections.abc import Callable

from pdserve.router.text.parsers.base import CallSink, ReasoningFormat, ReasoningSink, Slot, ToolFormat, Turns
from pdserve.router.text.parsers.reader import Emit, Reader, Waiting
from pdserve.router.text.parsers.tagged import read_json_arguments

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_CALL = "<|call|>"
_BODY_ENDS = (_END, _CALL, "<|return|>", _START)
_MARKERS = (_CHANNEL, _CONSTRAIN, _MESSAGE, *_BODY_ENDS)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def _read_messages(reader: Reader, begin_body: Callable[[str], Waiting[Emit]]) -> Waiting[None]:
    """`begin_body` takes a header, may read the start of the body, and returns where the rest of the body goes."""
    has_start = False
    while (yield from reader.peek()):
        header: list[str] = []
        if not has_start:
            # A message that the answer continues has no header at all.
            for first_piece in (_START, _CHANNEL, " to="):
                if (yield from reader.take(first_piece)):
                    header.append(first_piece)
                    break
        if (has_start or header) and not (yield from reader.pass_until(_MESSAGE, header.append)):
            return
        emit = yield from begin_body("".join(header).removeprefix(_START))
        has_start = (yield from reader.pass_until_any(_BODY_ENDS, emit, padding="")) == _START


def _read_reasoning(reader: Reader, sink: ReasoningSink, pass_on: Emit) -> Waiting[None]:
    def begin_body(header: str) -> Waiting[Emit]:
        is_call = _RECIPIENT.search(header) is not None
        sink.is_reasoning = not is_call and f"{_CHANNEL}analysis" in header
        if is_call:
            pass_on(_START + header + _MESSAGE)
            # The arguments are read as JSON, because a string in them may spell a tag.
            yield from reader.skip()
            yield from reader.json_value(pass_on)
            if (yield from reader.pass_until_any((_CALL, _END), pass_on, padding="")):
                pass_on(_CALL)
        return sink.add_reasoning if sink.is_reasoning else pass_on

    yield from _read_messages(reader, begin_body)


def _read_calls(reader: Reader, sink: CallSink) -> Waiting[None]:
    def begin_body(header: str) -> Waiting[Emit]:
        recipient = _RECIPIENT.search(header)
        if recipient is None:
            return sink.add_text
        yield from reader.skip()
        if (yield from reader.peek()) in ("{", "<"):
            yield from read_json_arguments(reader, sink, recipient[1])
            return lambda _: None
        sink.begin_call(recipient[1])
        return sink.add_arguments

    yield from _read_messages(reader, begin_body)


def _fit_history(turns: Turns) -> Turns:
    """The template shows one call of a turn, and takes a result for that of the latest call.

    So each call gets a turn of its own, followed by its result. The template calls a turn's reasoning `thinking`.
    """
    fitted: Turns = []
    # The calls of the latest assistant's turn that have not been written yet, by their positions in that turn.
    waiting: OrderedDict[int, dict[str, object]] = OrderedDict()
    positions: dict[object, int] = {}  # By the call's id.
    for turn in turns:
        if turn["role"] == "tool" and waiting:
            position = positions.get(turn.get("tool_call_id"), -1)
            _append_call(fitted, waiting.pop(position if position in waiting else next(iter(waiting))))
        elif turn["role"] != "tool":
            while waiting:
                _append_call(fitted, waiting.popitem(last=False)[1])
        if "tool_calls" in turn:
            waiting = OrderedDict(enumerate(turn["tool_calls"]))
            positions = {call.get("id"): position for position, call in reversed(waiting.items())}
            # The template refuses a call that has both, and shows either one as reasoning.
            thinking = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
            fitted.append({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": []})
        else:
            fitted.append(turn)
    for call in waiting.values():
        _append_call(fitted, call)
    return fitted


def _append_call(turns: Turns, call: dict[str, object]) -> None:
    if turns[-1].get("tool_calls") != []:
        turns.append({"role": "assistant", "content": ""})
    turns[-1]["tool_calls"] = [call]


def _fits(template: str) -> bool:
    return _CHANNEL in template and _MESSAGE in template


TOOLS = ToolFormat(
    names=("openai",),
    fits=_fits,
    tags_delimit_turns=True,
    read=_read_calls,
    markers=_MARKERS,
    opening=_START,
    before_calls=("assistant", _CHANNEL),
    call=("commentary", " to=functions.", Slot.NAME, " ", _CONSTRAIN, "json", _MESSAGE, Slot.ARGUMENTS),
    parallel=False,
    stop_tag=_CALL,
    fit_history=_fit_history,
)
REASONING = ReasoningFormat(
    names=("openai_gptoss",),
    fits=_fits,
    tags_delimit_turns=True,
    start=f"{_CHANNEL}analysis{_MESSAGE}",
    end=_END,
    read=_read_reasoning,
    other_markers=_MARKERS,
    before_text=(_START, "assistant", _CHANNEL, "final", _MESSAGE),
)
