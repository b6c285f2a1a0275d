"""What a format of tool calls or of reasoning declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pdserve.router.text.parsers.reader import Reader, Waiting


class CallSink(Protocol):
    """Takes what a tool format finds in an answer."""

    tool_names: frozenset[str]  # those that the request offers

    def add_text(self, text: str) -> None: ...

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Format:
    names: tuple[str, ...]  # ours, then vLLM's and FastDeploy's
    fits: Callable[[str], bool]  # whether the source of a chat template is written for it


@dataclass(frozen=True, kw_only=True)
class ToolFormat(Format):
    read: Callable[[Reader, CallSink], Waiting[None]]
    markers: tuple[str, ...]  # what `read` looks for, which a tokenizer may count as special
    # A grammar makes the model write a call as: opening, a line of JSON, closing.
    opening: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    parallel: bool = True  # whether the model's template takes several calls in a turn


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    start: str
    end: str
    wrapper: tuple[str, str] | None = None  # tags around the text that follows the reasoning

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *(self.wrapper or ()))
