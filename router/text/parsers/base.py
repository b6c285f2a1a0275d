"""What the format of a tool-call parser or of a reasoning parser declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from pdserve.router.text.parsers.reader import Emit, Reader, Waiting

Turns = list[dict[str, Any]]


class CallSink(Protocol):
    """Receives the text and the calls that a tool-call parser finds in an answer."""

    tool_schemas: Mapping[str, object]  # The schema of each tool's arguments, by the tool's name.

    def add_text(self, text: str) -> None: ...

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


class ReasoningSink(Protocol):
    is_reasoning: bool

    def add_reasoning(self, text: str) -> None: ...


class Slot(Enum):
    """The places in a layout that differ from call to call."""

    NAME = auto()
    QUOTED_NAME = auto()  # The function's name as a JSON string.
    INDEX = auto()  # The call's number.
    ARGUMENTS = auto()


# Text as a model writes it. Each tag is a piece of its own, because the tokenizer may have a token for it.
Layout = tuple[str | Slot, ...]


@dataclass(frozen=True, kw_only=True)
class XmlArguments:
    """The pieces around each argument, in a format that writes strings bare and other values as JSON."""

    before_key: tuple[str, ...]
    before_value: tuple[str, ...]
    value_end: str  # The tag that ends a value.
    value_padding: str = ""  # What stands between a value and that tag.
    after_value: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Format:
    names: tuple[str, ...]  # The names for the parser's flag: ours first, then those of vLLM and FastDeploy.
    fits: Callable[[str], bool]  # Tells from a chat template's source whether the model writes this format.
    tags_delimit_turns: bool = False  # The tags also begin and end turns, so a client's text never becomes one.


@dataclass(frozen=True, kw_only=True)
class ToolFormat(Format):
    read: Callable[[Reader, CallSink], Waiting[None]]  # The parser. It reads a whole answer into the sink.
    markers: tuple[str, ...]  # The tags that `read` looks for. It sees them even if they are special tokens.
    # Under a grammar, the model writes `opening`, `before_calls`, each `call` with `separator` between, `after_calls`.
    opening: str = ""
    before_calls: tuple[str, ...] = ()
    call: Layout
    separator: tuple[str, ...] = ()
    after_calls: tuple[str, ...] = ()
    xml: XmlArguments | None = None  # Without this, the arguments are one JSON object.
    parallel: bool = True  # Whether the model's template accepts several calls in one turn.
    stop_tag: str = ""  # A token that ends the answer after a call, even if the model's files do not list it as EOS.
    fit_history: Callable[[Turns], Turns] | None = None  # Rewrites earlier calls as the model's template needs them.


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    start: str
    end: str
    wrapper: tuple[str, str] | None = None  # The tags around the text that follows the reasoning.
    # The next three are for a format that is more than a pair of markers.
    read: Callable[[Reader, ReasoningSink, Emit], Waiting[None]] | None = None  # It emits all that is not reasoning.
    other_markers: tuple[str, ...] = ()
    before_text: tuple[str, ...] = ()  # The pieces that the model must write between its reasoning and its text.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *(self.wrapper or ()), *self.other_markers)
