"""Gets the file of each of a request's media, and has it decoded."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pdserve.router.api.errors import ApiError, invalid
from pdserve.router.api.guards.key_guard import Caller
from pdserve.router.api.limits import MAX_TOKENIZED
from pdserve.router.api.media.attachments import Attachment
from pdserve.router.api.media.parts import MediaInput, media_in
from pdserve.router.api.parsing.schema import ChatRequest
from pdserve.router.fetching.errors import FetchError
from pdserve.router.fetching.fetcher import Fetcher
from pdserve.router.media.limits import MAX_FILE_BYTES
from pdserve.router.media.medium import DecoderError, MediaError, Medium
from pdserve.router.media.processor import MediaProcessor
from pdserve.router.streams.generation import Cluster
from pdserve.router.text.model import ServedModel
from pdserve.router.text.threads import run_off_loop

LoadedMedia = Mapping[MediaInput, Medium]

_DATA_URL_HEADER = re.compile(r"\s*data:([^,]{0,200})(,?)", re.IGNORECASE)
# A request waits for this much memory for each URL before it fetches any, and gives back what it did not need.
_GUESSED_FILE_BYTES = 8 * 2**20


class MediaLoader:
    def __init__(self, cluster: Cluster, fetcher: Fetcher) -> None:
        self._cluster = cluster
        self._fetcher = fetcher
        # However many requests decode base64, one piece is decoded in each turn of the event loop.
        self._decoding = asyncio.Lock()

    async def load(self, request: ChatRequest, model: ServedModel, caller: Caller, *, body_bytes: int) -> LoadedMedia:
        """Leaves media alone if the model takes none. They are refused when the messages are rendered."""
        processor = model.media_processor
        if processor is None or not any(isinstance(message.content, list) for message in request.messages):
            return {}
        inputs = await run_off_loop(lambda: media_in(request.messages), body_bytes)
        if not inputs:
            return {}
        if self._cluster.lacks_encoder(model.key):
            raise invalid(inputs[0].path, "this model's nodes take text only, because they run no encoder for media")
        options = request.mm_processor_kwargs or {}
        await run_off_loop(lambda: _check_inputs(inputs, options, model, processor), body_bytes)
        distinct = list(dict.fromkeys(inputs))
        num_urls = sum(not _DATA_URL_HEADER.match(each.url) for each in distinct)
        if num_urls and not caller.memory.has_media:  # A request that has media has had its turn.
            await caller.memory.wait_for_media(num_urls * _GUESSED_FILE_BYTES, is_guess=True)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {each: group.create_task(self._load_one(each, options, processor, caller)) for each in distinct}
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            caller.memory.release_unused()
        loaded = {each: task.result() for each, task in tasks.items()}
        if sum(loaded[each].num_tokens for each in inputs) > MAX_TOKENIZED:
            raise invalid("messages", f"its images and videos come to more than {MAX_TOKENIZED} tokens")
        return loaded

    async def _load_one(
        self, medium: MediaInput, options: dict[str, Any], processor: MediaProcessor, caller: Caller
    ) -> Medium:
        try:
            data = await self._read(medium, caller)
            options = _with_own_options(options, medium)
            return await processor.prepare(
                data, medium.kind, detail=medium.detail, options=options, cache_scope=caller.cache_scope
            )
        except (FetchError, MediaError) as error:
            raise invalid(medium.path, str(error), code=f"invalid_{medium.kind}") from None
        except DecoderError as error:
            raise ApiError(500, f"{medium.path}: {error}") from None

    async def _read(self, medium: MediaInput, caller: Caller) -> bytes:
        header = _DATA_URL_HEADER.match(medium.url)
        if header is None:
            max_bytes = MAX_FILE_BYTES[medium.kind]
            return await self._fetcher.fetch(medium.url, max_bytes=max_bytes, reserve=caller.memory.reserve_media)
        if not header[1].lower().endswith(";base64") or not header[2]:
            raise FetchError("a data URL must be in base64, and begin as in data:image/png;base64,")
        if header[1].lower().startswith("video/jpeg"):
            raise FetchError("a video cannot be a list of JPEG frames; send a video file, or each frame as an image")
        return await self._decode(caller.attachments.find(medium.url[header.end() :]))

    async def _decode(self, attachment: Attachment) -> bytes:
        steps = attachment.decode()
        try:
            while attachment.data is None:
                async with self._decoding:
                    next(steps, None)
                    await asyncio.sleep(0)
        except ValueError:
            raise FetchError("its data is not valid base64") from None
        return attachment.data


def _with_own_options(options: dict[str, Any], medium: MediaInput) -> dict[str, Any]:
    """Puts a part's options into the section for its kind, which goes over the rest of `mm_processor_kwargs`."""
    own = {name: value for name, value in medium.options if medium.kind == "video" or name.endswith("_pixels")}
    if not own:
        return options
    section_name = f"{medium.kind}s_kwargs"
    section = (options.get(section_name) or {}) | own
    if "fps" in own:
        section.pop("num_frames", None)
    return options | {section_name: section}


def _check_inputs(
    inputs: list[MediaInput], options: dict[str, Any], model: ServedModel, processor: MediaProcessor
) -> None:
    """Makes the checks that need no file."""
    counts: Counter[str] = Counter()
    for medium in inputs:
        kind = medium.kind
        if kind not in processor.kinds:
            raise invalid(medium.path, f"this model takes no {kind}s")
        counts[kind] += 1
        limit = model.media_limits[kind]
        if counts[kind] > limit:
            raise invalid(medium.path, f"the limit on a prompt's {kind}s is {limit} (--limit-mm-per-prompt)")
        _check_options(processor, dict(medium.options), medium.path)
    _check_options(processor, options, "mm_processor_kwargs")


def _check_options(processor: MediaProcessor, options: dict[str, Any], param: str) -> None:
    try:
        processor.check_options(options)
    except MediaError as error:
        raise invalid(param, str(error)) from None
