"""Writes the tokens that stand for a medium, and gives each of its items a span with its M-RoPE positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenizers import Tokenizer

from pdserve.common.media import MediaSpan
from pdserve.router.media.medium import Plan
from pdserve.router.media.recipes import as_float32

_MAX_JOINED_TOKENS = 16


class PromptWriter:
    """A prompt that grows from left to right."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.tokens: list[int] = []
        self.spans: list[MediaSpan] = []

    @property
    def position(self) -> int:
        """The position of the next token."""
        if not self.spans:
            return len(self.tokens)
        return self.spans[-1].next_position + len(self.tokens) - self.spans[-1].end

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def add_text(self, text: str) -> None:
        self.tokens += self.encode(text)

    def add_item(self, token: int, item_hash: bytes, plan: Plan, *, time: int, origin: int, next_position: int) -> None:
        span = MediaSpan(
            hash=item_hash,
            start=len(self.tokens),
            rows=plan.rows,
            columns=plan.columns,
            time=time,
            origin=origin,
            next_position=next_position,
        )
        self.spans.append(span)
        self.tokens += [token] * span.num_tokens

    def add_grids(self, token: int, hashes: Sequence[bytes], plan: Plan, *, time_step: float = 1.0) -> None:
        """Adds items that share their rows and columns, and differ in time. Text goes on after the highest position."""
        origin = self.position
        for index, item_hash in enumerate(hashes):
            time = origin + int(as_float32(index * time_step))
            next_position = max(time + 1, origin + plan.rows, origin + plan.columns)
            self.add_item(token, item_hash, plan, time=time, origin=origin, next_position=next_position)


class Layout(Protocol):
    @property
    def placeholder(self) -> int:
        """The token that a chat template writes once for the medium, and that fills its spans."""

    @property
    def wrapper(self) -> tuple[int, int] | None:
        """The tokens before and after the placeholder that the layout replaces too, where a template has them."""

    def write(self, prompt: PromptWriter, plan: Plan, hashes: Sequence[bytes]) -> None: ...


@dataclass(frozen=True)
class GridLayout:
    """The items follow each other directly."""

    placeholder: int
    positions_per_second: float = 0  # Qwen2.5-VL's time positions follow the clock. Other models count items.
    wrapper: None = None

    def write(self, prompt: PromptWriter, plan: Plan, hashes: Sequence[bytes]) -> None:
        time_step = 1.0
        if self.positions_per_second:
            time_step = as_float32(self.positions_per_second * as_float32(plan.item_duration_s))
        prompt.add_grids(self.placeholder, hashes, plan, time_step=time_step)


@dataclass(frozen=True)
class TimestampLayout:
    """Qwen3-VL's video: each item is laid out as an image, after a text that gives its time."""

    placeholder: int
    wrapper: tuple[int, int]

    def write(self, prompt: PromptWriter, plan: Plan, hashes: Sequence[bytes]) -> None:
        start_token, end_token = self.wrapper
        punctuation = _take_back_punctuation(prompt)
        for index, item_hash in enumerate(hashes):
            times_s = plan.frame_times_s[index * plan.frames : (index + 1) * plan.frames]
            middle_s = (times_s[0] + times_s[-1]) / 2
            prompt.add_text(f"{punctuation}<{middle_s:.1f} seconds>")
            punctuation = ""
            prompt.tokens.append(start_token)
            prompt.add_grids(self.placeholder, [item_hash], plan)
            prompt.tokens.append(end_token)


def _take_back_punctuation(prompt: PromptWriter) -> str:
    """Removes the punctuation and spaces at the prompt's end, which may form one token with a "<" that follows.

    Only text without letters is tokenized again, so a client's text cannot turn into a control token.
    """
    tokens = prompt.tokens
    first = len(tokens)
    earliest = max(first - _MAX_JOINED_TOKENS, prompt.spans[-1].end if prompt.spans else 0)
    while first > earliest:
        piece = prompt.tokenizer.decode([tokens[first - 1]], skip_special_tokens=False)
        if not piece or any(character.isalnum() for character in piece):
            break
        first -= 1
    text: str = prompt.tokenizer.decode(tokens[first:], skip_special_tokens=False)
    if prompt.encode(text) != tokens[first:]:  # The tokens begin inside a character.
        return ""
    del tokens[first:]
    return text


@dataclass(frozen=True)
class TileLayout:
    """Idefics3's image: each tile follows a tag with its row and column, and the whole image comes last."""

    placeholder: int
    wrapper: None = None

    def write(self, prompt: PromptWriter, plan: Plan, hashes: Sequence[bytes]) -> None:
        edge = "<fake_token_around_image>"
        tags = []
        for row in range(1, plan.tile_rows + 1):
            for column in range(1, plan.tile_columns + 1):
                line_break = "\n" if column == 1 and row > 1 else ""
                tags.append(f"{line_break}{edge}<row_{row}_col_{column}>")
        gap = "\n\n" if tags else ""
        tags.append(f"{gap}{edge}<global-img>")
        for tag, item_hash in zip(tags, hashes, strict=True):
            prompt.add_text(tag)
            start = prompt.position  # Without M-RoPE, a token's position is its index.
            end = start + plan.rows * plan.columns
            prompt.add_item(self.placeholder, item_hash, plan, time=start, origin=start, next_position=end)
        prompt.add_text(edge)
