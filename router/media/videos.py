"""Samples a video's frames with PyAV, makes them upright, and resizes them. This runs in a decoder process.

The file is read twice. The first pass decodes nothing, and learns when each frame is shown and which are keyframes.
The second decodes the sampled frames, and skips the stretches that none of them depends on.
"""

import bisect
import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import av
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image, ImageDraw, ImageFont

from pdserve.router.media.images import resize
from pdserve.router.media.limits import MAX_DECODED_PIXELS, MAX_FRAME_PIXELS, MAX_VIDEO_FRAMES
from pdserve.router.media.medium import MediaError, Plan
from pdserve.router.media.recipes import VideoRecipe
from pdserve.router.media.signatures import describe_file

# FFmpeg knows hundreds of formats, among them playlists that would make it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,gif"
_CONTAINER_NAMES = "MP4, QuickTime, WebM, Matroska, AVI, MPEG-TS or GIF"
_CODECS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mjpeg", "prores", "gif")
_CODEC_NAMES = "H.264, H.265, VP8, VP9, AV1, MPEG-4, MPEG-2, Motion JPEG, ProRes or GIF"
_CODEC_OPTIONS = {"codec_whitelist": ",".join(_CODECS), "max_pixels": str(2 * MAX_FRAME_PIXELS)}  # Codecs pad frames.
_THREADS = 2
_FALLBACK_FPS = 24.0
# By the signs of the four numbers of a display matrix that rotate and mirror, what makes a frame upright.
_TRANSPOSES = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class _Index:
    """What the first pass learns. A frame's *stamp* is its presentation time, in the stream's time base."""

    stamps: list[int]  # Of the frames that are shown, in that order.
    duration: float  # In the same unit.
    fps: float
    frame_pixels: int
    # AVI has no presentation times. Its stamps only count the frames, and it is decoded from its start.
    has_times: bool
    packet_of: dict[int, int]  # By stamp, the number of the frame's packet.
    keyframes: list[int]  # Their stamps, in order.

    def stamp_of(self, number: int) -> int:
        """Returns the frame that would have this number at a constant frame rate. So time decides, not the count."""
        middle = self.stamps[0] + (number + 0.5) * self.duration / len(self.stamps)
        return self.stamps[bisect.bisect_right(self.stamps, middle) - 1]

    def stretches(self, wanted: list[int]) -> list[range]:
        """Returns the packets to decode for these stamps. Each stretch begins at a keyframe."""
        stretches: list[range] = []
        for stamp in wanted:
            num_before = bisect.bisect_right(self.keyframes, stamp)
            start = self.packet_of[self.keyframes[num_before - 1]] if num_before else 0
            stop = self.packet_of[stamp] + 1 if self.has_times else len(self.stamps)
            while stretches and start <= stretches[-1].stop:
                earlier = stretches.pop()
                start = min(start, earlier.start)
                stop = max(stop, earlier.stop)
            stretches.append(range(start, stop))
        return stretches


def decode_video(data: bytes, recipe: VideoRecipe, item: int) -> tuple[Plan, Iterator[bytes]]:
    """Returns the plan, and the pixels of the batch that has the item."""
    index = _read_index(data)
    sampled = recipe.sample(len(index.stamps), index.fps)
    wanted = [index.stamp_of(number) for number in sampled]
    num_decoded = sum(map(len, index.stretches(wanted)))
    if num_decoded * index.frame_pixels > MAX_DECODED_PIXELS:
        raise MediaError(
            f"sampling it means decoding {num_decoded} frames of {index.frame_pixels} pixels, over the limit of "
            f"{MAX_DECODED_PIXELS} pixels in all; shorten it, or give a lower fps or num_frames in mm_processor_kwargs"
        )
    # Only a decoded frame tells how the video is rotated.
    (first_frame,) = _decode_frames(data, index, wanted[:1])
    transpose = _find_transpose(first_frame)
    width, height = _upright(first_frame, transpose).size
    plan = recipe.plan(height, width, sampled=sampled, total_frames=len(index.stamps), source_fps=index.fps)
    wanted += wanted[-1:] * (len(plan.frame_times_s) - len(wanted))

    def make_items() -> Iterator[bytes]:
        batch = plan.batch_of(item)
        start = batch.start * plan.frames
        stop = batch.stop * plan.frames
        # The first batch decodes the later frames too, so that a damaged file is refused before a node has it.
        frames = _decode_frames(data, index, wanted[start:stop] if start else wanted)
        group = []
        for number, frame in enumerate(frames, start):
            if number >= stop:
                continue
            image = _upright(frame, transpose)
            if recipe.draw_on_frames:
                _draw_time(image, plan.frame_times_s[number], recipe.font)
            group.append(resize(image, width=plan.width, height=plan.height, resample=recipe.resample).tobytes())
            if len(group) == plan.frames:
                yield b"".join(group)
                group = []

    return plan, make_items()


def _refuse_to_open(url: str, *_: object) -> NoReturn:
    raise MediaError("the file refers to another file or URL")


@contextmanager
def _open(data: bytes) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        container = av.open(
            io.BytesIO(data),
            mode="r",
            options=_CODEC_OPTIONS,
            container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"},
            metadata_errors="ignore",
            io_open=_refuse_to_open,
        )
    except (MediaError, MemoryError):
        raise
    except Exception as error:  # PyAV raises many types.
        description = describe_file(data)
        if description.endswith(" file"):
            raise MediaError(f"the file is {description} that is damaged or cut short") from error
        raise MediaError(f"the file is {description}; a video must be {_CONTAINER_NAMES}") from error
    try:
        with container:
            yield container, _choose_stream(container, data)
    except (MediaError, MemoryError):
        raise
    except Exception as error:
        raise MediaError(f"the video is damaged or cut short ({getattr(error, 'strerror', error)})") from error


def _choose_stream(container: InputContainer, data: bytes) -> VideoStream:
    description = describe_file(data)
    if description in ("a HEIC image", "an AVIF image"):  # FFmpeg would show one of such an image's tiles.
        raise MediaError(f"the file is {description}; a video must be {_CONTAINER_NAMES}")
    # The cover of a song is a video stream too.
    streams = [each for each in container.streams.video if not each.disposition & av.stream.Disposition.attached_pic]
    if not streams:
        raise MediaError("the file has no video stream")
    stream = streams[0]
    codec = stream.codec_context
    if codec is None or codec.name not in _CODECS:
        raise MediaError(f"its codec is {codec.name if codec else 'unknown'}, and must be {_CODEC_NAMES}")
    _check_frame_size(width=codec.width, height=codec.height)
    codec.options = dict(_CODEC_OPTIONS)
    codec.thread_type = "AUTO"
    codec.thread_count = _THREADS
    return stream


def _check_frame_size(*, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise MediaError(f"its frames have {width} x {height} pixels, over the limit of {MAX_FRAME_PIXELS}")


def _read_index(data: bytes) -> _Index:
    packet_of: dict[int, int] = {}
    keyframes = []
    durations: dict[int, int] = {}  # By stamp, for the frames that are shown.
    num_packets = 0
    end_s = 0.0
    with _open(data) as (container, stream):
        has_times = container.format.name != "avi"
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index or not packet.size:
                continue
            if packet.is_corrupt:
                raise MediaError("the video is damaged or cut short")
            if num_packets == MAX_VIDEO_FRAMES:
                raise MediaError(f"it has more frames than the limit of {MAX_VIDEO_FRAMES}")
            stamp = packet.pts if has_times else num_packets
            if stamp is not None:
                packet_of[stamp] = num_packets
                if packet.is_keyframe and has_times:
                    keyframes.append(stamp)
                if not packet.is_discard:  # A trimmed clip keeps the frames that its first one depends on.
                    durations[stamp] = (packet.duration or 0) if has_times else 1
            num_packets += 1
        stated_s = (container.duration or 0) / av.time_base
        if end_s < 0.9 * stated_s - 0.5:
            raise MediaError(f"the video is cut short: it ends after {end_s:.1f} of its {stated_s:.1f} seconds")
        # A stream that was cut between keyframes shows nothing until the next one.
        first_stamp = min(keyframes, default=-math.inf)
        stamps = sorted(stamp for stamp in durations if stamp >= first_stamp)
        if not stamps:
            raise MediaError("the video has no frames")
        span = stamps[-1] - stamps[0]
        duration = span + (durations[stamps[-1]] or span / max(1, len(stamps) - 1))
        fps = float(stream.average_rate or _FALLBACK_FPS)
        # The stated rate is exact where the stamps are rounded, but it may be far from a variable rate's average.
        duration_s = float(duration * (stream.time_base or 0)) if has_times else 0
        if duration_s > 0 and abs(duration_s * fps - len(stamps)) > 1:
            fps = len(stamps) / duration_s
        return _Index(
            stamps=stamps,
            duration=max(0, duration),
            fps=fps,
            frame_pixels=stream.codec_context.width * stream.codec_context.height,
            has_times=has_times,
            packet_of=packet_of,
            keyframes=sorted(keyframes),
        )


def _decode_frames(data: bytes, index: _Index, wanted: list[int]) -> Iterator[av.VideoFrame]:
    """Yields a frame for each stamp. Where a packet gives no frame, the next frame stands in, or the last."""
    num_found = 0
    frame = None
    with _open(data) as (container, stream):
        for count, frame in enumerate(_decode_stretches(container, stream, index.stretches(wanted))):
            _check_frame_size(width=frame.width, height=frame.height)
            stamp = frame.pts if index.has_times else count
            while stamp is not None and wanted[num_found] <= stamp:
                yield frame
                num_found += 1
                if num_found == len(wanted):
                    return
    if frame is None:
        raise MediaError("the video is damaged: its frames cannot be decoded")
    yield from [frame] * (len(wanted) - num_found)


def _decode_stretches(
    container: InputContainer, stream: VideoStream, stretches: list[range]
) -> Iterator[av.VideoFrame]:
    codec = stream.codec_context
    packets = enumerate(packet for packet in container.demux(stream) if packet.size)
    for stretch in stretches:
        for number, packet in packets:
            if number < stretch.start:
                continue
            yield from codec.decode(packet)
            if number + 1 >= stretch.stop:
                break
        yield from codec.decode(None)
        codec.flush_buffers()


def _find_transpose(frame: av.VideoFrame) -> Image.Transpose | None:
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(side_data))
    signs = [(value > 0) - (value < 0) for value in (a, b, c, d)]
    return _TRANSPOSES.get((signs[0], signs[1], signs[2], signs[3]))


def _upright(frame: av.VideoFrame, transpose: Image.Transpose | None) -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    return image if transpose is None else image.transpose(transpose)


def _draw_time(image: Image.Image, time_s: float, font_file: bytes) -> None:
    """ERNIE-4.5-VL was trained on frames with their time in the top left corner, in black with a white outline."""
    minutes, seconds = divmod(time_s, 60)
    hours, minutes = divmod(int(minutes), 60)
    font_size = max(1, int(min(image.size) * 0.1))
    ImageDraw.Draw(image).text(
        (0, 0),
        f"time: {hours:02d}:{minutes:02d}:{seconds:05.2f}",
        font=ImageFont.truetype(io.BytesIO(font_file), font_size),
        fill="black",
        stroke_width=int(font_size * 0.1),
        stroke_fill="white",
    )
