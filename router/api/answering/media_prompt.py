"""Puts the tokens of a prompt's images and videos in the places that the chat template has left for them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.common.media import MediaSpan
from pdserve.router.api.answering.truncation import Truncation
from pdserve.router.api.errors import invalid
from pdserve.router.media.medium import Kind, MediaError, Medium
from pdserve.router.media.processor import MediaProcessor
from pdserve.router.text.model import ServedModel

# Templates put tokens such as <|vision_start|> and <|IMAGE_END|> around a placeholder.
_OPENING = re.compile(r"<\|(vision|image|video)_start\|>", re.IGNORECASE)
_CLOSING = re.compile(r"<\|(vision|image|video)_end\|>", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class PromptMedia:
    media: Sequence[Medium] = ()  # In the prompt's order.
    spans: tuple[MediaSpan, ...] = ()

    def count_tokens(self, kind: Kind) -> int:
        return sum(medium.num_tokens for medium in self.media if medium.kind == kind)

    def count_positions(self, prompt_tokens: int) -> int:
        """Returns how much of the context the prompt takes. A video's times can run ahead of its tokens."""
        if not self.spans:
            return prompt_tokens
        last = self.spans[-1]
        latest_time = max(span.time for span in self.spans)
        return max(prompt_tokens, latest_time + 1, last.next_position + prompt_tokens - last.end)


NO_MEDIA = PromptMedia()


def has_place_for_each(media: Sequence[Medium], tokens: list[int], processor: MediaProcessor) -> bool:
    wanted = Counter(processor.placeholders[medium.kind] for medium in media)
    return all(tokens.count(token) == wanted[token] for token in processor.placeholders.values())


def expand_media(
    tokens: list[int], media: Sequence[Medium], model: ServedModel, truncation: Truncation | None
) -> tuple[list[int], PromptMedia, bool]:
    """Returns the prompt, its media, and whether it was cut. `tokens` have one placeholder for each medium.

    The cut is made before the placeholders are expanded, so a medium is kept or dropped whole, and its positions are
    those of the prompt that is sent.
    """
    processor = model.media_processor
    assert processor is not None
    try:
        expanded, spans = processor.expand(tokens, media)
        if truncation is None or len(expanded) <= truncation.max_tokens:
            return expanded, PromptMedia(media, spans), False
        kept, kept_media = _cut(tokens, media, model, processor, truncation)
        expanded, spans = processor.expand(kept, kept_media)
    except MediaError as error:
        raise invalid("messages", str(error)) from None
    if not expanded:
        raise invalid("truncate_prompt_tokens", "leaves no token, because an image or a video is never cut in two")
    return expanded, PromptMedia(kept_media, spans), True


@dataclass(frozen=True, slots=True)
class _Run:
    """Some text, or a placeholder with the markers around it."""

    tokens: list[int]
    size_tokens: int  # Once it is expanded.
    medium: Medium | None = None


def _cut(
    tokens: list[int], media: Sequence[Medium], model: ServedModel, processor: MediaProcessor, truncation: Truncation
) -> tuple[list[int], list[Medium]]:
    bos = tokens[:1] if truncation.keeps_bos(tokens, model) else []
    runs = _runs(tokens[len(bos) :], media, model, processor)
    step = -1 if truncation.side == "left" else 1
    room = truncation.max_tokens - len(bos)
    kept = []
    for run in runs[::step]:
        if run.size_tokens > room:
            if room and not run.medium:
                kept.append(_Run(Truncation(room, truncation.side).cut(run.tokens), room))
            break
        kept.append(run)
        room -= run.size_tokens
    kept = kept[::step]
    return bos + [token for run in kept for token in run.tokens], [run.medium for run in kept if run.medium]


def _runs(tokens: list[int], media: Sequence[Medium], model: ServedModel, processor: MediaProcessor) -> list[_Run]:
    def has_marker(index: int, marker: re.Pattern[str]) -> bool:
        return 0 <= index < len(tokens) and bool(marker.fullmatch(model.tokenizer.id_to_token(tokens[index]) or ""))

    places = [index for index, token in enumerate(tokens) if token in processor.reserved_token_ids]
    runs = []
    text_start = 0
    for place, medium in zip(places, media, strict=True):
        start = place - 1 if has_marker(place - 1, _OPENING) else place
        end = place + 2 if has_marker(place + 1, _CLOSING) else place + 1
        expanded, _ = processor.expand(tokens[start:end], [medium])
        runs.append(_Run(tokens[text_start:start], start - text_start))
        runs.append(_Run(tokens[start:end], len(expanded), medium))
        text_start = end
    return [*runs, _Run(tokens[text_start:], len(tokens) - text_start)]
