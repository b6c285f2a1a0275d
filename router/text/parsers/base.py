"""What the format of a tool-call parser or of a reasoning parser declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pdserve.router.text.parsers.reader import Reader, Waiting


class CallSink(Protocol):
    """Receives the text and the calls that a tool-call parser finds in an answer."""

    tool_names: frozenset[str]  # The names of the tools that the request offers.

    def add_text(self, text: str) -> None: ...

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Format:
    names: tuple[str, ...]  # The names for the parser's flag: ours first, then those of vLLM and FastDeploy.
    fits: Callable[[str], bool]  # Tells from a chat template's source whether the model writes this format.


@dataclass(frozen=True, kw_only=True)
class ToolFormat(Format):
    read: Callable[[Reader, CallSink], Waiting[None]]  # The parser. It reads a whole answer into the sink.
    markers: tuple[str, ...]  # The tags that `read` looks for. It sees them even if they are special tokens.
    # Under a grammar, the model writes each call as `opening`, a line of JSON and `closing`.
    opening: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    parallel: bool = True  # Whether the model's template accepts several calls in one turn.


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    start: str
    end: str
    wrapper: tuple[str, str] | None = None  # The tags around the text that follows the reasoning.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *(self.wrapper or ()))
