"""Reads the content parts that stand for an image or a video, in the spellings of the common clients."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pdserve.router.api.errors import invalid, unsupported
from pdserve.router.api.parsing.schema import ContentPart, Detail, MediaUrl, Message
from pdserve.router.media.medium import Kind

_KINDS: dict[str, Kind] = {
    "image_url": "image",
    "input_image": "image",
    "image": "image",
    "video_url": "video",
    "input_video": "video",
    "video": "video",
}
_MEDIA_FIELDS = ("image_url", "image", "video_url", "video", "audio_url", "input_audio")
_OPTION_NAMES = ("min_pixels", "max_pixels", "fps", "min_frames", "max_frames")


@dataclass(frozen=True, slots=True)
class MediaInput:
    """An image or a video as a client gave it. Equal ones are fetched and decoded once."""

    kind: Kind
    url: str = field(repr=False)
    detail: Detail = "auto"
    options: tuple[tuple[str, float], ...] = ()  # These go over the request's `mm_processor_kwargs`.
    path: str = field(default="", compare=False)  # Errors name this place in the client's request.


class TranslatedPart(ContentPart, kw_only=True):
    """A part that a protocol has made from its own form of a medium."""

    medium: MediaInput


def read_medium(part: ContentPart | str, path: str) -> MediaInput | None:
    """Returns None if the part is no image or video."""
    if isinstance(part, str):
        return None
    if isinstance(part, TranslatedPart):
        return part.medium
    # vLLM lets a part leave its type out.
    part_type = part.type or next((name for name in ("image_url", "video_url") if _is_given(part, name)), "")
    kind = _KINDS.get(part_type)
    if kind is None:
        _refuse_further_media(part, path, _MEDIA_FIELDS, own_field=part_type)
        return None
    own_field = next((name for name in (f"{kind}_url", kind, "url") if _is_given(part, name)), "file_id")
    _refuse_further_media(part, path, (*_MEDIA_FIELDS, "url", "file_id"), own_field=own_field)
    if part.text:
        raise invalid(f"{path}.text", "text needs a part of its own, beside that of the image or video")
    given = getattr(part, own_field)
    if own_field == "file_id" and given:
        raise unsupported(f"{path}.file_id", "the server stores no files; give a URL or a data URL")
    source = given if isinstance(given, MediaUrl) else MediaUrl(url=given)
    if not source.url:
        raise invalid(path, f"a URL is required in {kind}_url")
    options = {name: getattr(source, name) or getattr(part, name) for name in _OPTION_NAMES}
    return MediaInput(
        kind=kind,
        url=source.url,
        detail=source.detail or part.detail or "auto",
        options=tuple((name, value) for name, value in options.items() if value is not None),
        path=path,
    )


def _is_given(part: ContentPart, name: str) -> bool:
    """Some clients write every field of a part, and leave those empty that they do not use."""
    value = getattr(part, name)
    if isinstance(value, dict):
        return any(value.values())
    return bool(value.url if isinstance(value, MediaUrl) else value)


def _refuse_further_media(part: ContentPart, path: str, names: Sequence[str], *, own_field: str) -> None:
    for name in names:
        if name != own_field and getattr(part, name) and _is_given(part, name):
            raise invalid(f"{path}.{name}", "each medium needs a part of its own, with the type for its kind")


def media_in(messages: Sequence[Message]) -> list[MediaInput]:
    return [
        medium
        for message_index, message in enumerate(messages)
        if isinstance(message.content, list)
        for index, part in enumerate(message.content)
        if (medium := read_medium(part, f"messages[{message_index}].content[{index}]"))
    ]


def translated_content(pieces: Sequence[str | MediaInput]) -> str | list[ContentPart | str]:
    """Returns a chat message's content, which is one string unless there are media."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    return [piece if isinstance(piece, str) else TranslatedPart(medium=piece) for piece in pieces]
