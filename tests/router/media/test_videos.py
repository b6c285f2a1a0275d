"""Videos as people have them give their upright frames at the right times, or an error that names the cause."""

import io
import socket
import sys

import av
import numpy as np
import pytest

from pdserve.router.media import medium, videos
from pdserve.router.media.medium import MediaError
from tests.support.media_files import as_array, image_file, picture, video_file

FRAMES = [picture(64, 96, seed) for seed in range(4)]
# Each frame's grey tells its number, even after lossy coding.
NUMBERED = [np.full((64, 96, 3), 4 * number, np.uint8) for number in range(60)]
EVERY_FRAME = {"do_sample_frames": False}


@pytest.fixture
def watch(processor):
    def watch(data, **options):
        _, items = processor.process([processor.placeholders["video"]], [("video", data)], options=options)
        return np.concatenate([as_array(pixels) for _, pixels in items])

    return watch


def numbers_of(frames):
    return [round(frame.mean() / 4) for frame in frames]


def decode_plainly(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def remux(data, container, *, skip=0, shift=0):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][skip:]:
            packet.pts -= shift * packet.duration
            packet.dts -= shift * packet.duration
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0"}),
        ("matroska", "libx264", {"x264-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
        ("mov", "libx265", {"x265-params": "keyint=8:log-level=none:pools=none", "preset": "ultrafast"}),
        ("mpegts", "libx264", {"g": "8"}),
        ("mpegts", "mpeg2video", {"g": "8", "bf": "2"}),
        ("webm", "libvpx-vp9", {"g": "8", "deadline": "realtime"}),
        ("webm", "libvpx", {"g": "8"}),
        ("avi", "mpeg4", {"g": "8", "bf": "2"}),
        ("avi", "libx264", {"g": "8"}),
        ("avi", "mjpeg", {}),
        ("gif", "gif", {}),
    ],
)
def test_skipping_to_keyframes_gives_the_frames_that_plain_decoding_gives(watch, container, codec, options):
    frames = [np.roll(FRAMES[0], number, axis=1) for number in range(60)]
    data = video_file(frames, 25, container=container, codec=codec, **options)
    every = decode_plainly(data)
    assert (watch(data, num_frames=4) == every[[0, 20, 39, 59]]).all()
    assert (watch(data, num_frames=6) == every[[0, 12, 24, 35, 47, 59]]).all()
    assert (watch(data, fps=5) == watch(data, num_frames=12)).all()
    assert (watch(data, **EVERY_FRAME) == every).all()


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_rotated_video_comes_out_upright(watch, degrees, is_mirrored):
    # A player turns the stored frames counter-clockwise by the tag's angle, and then mirrors them.
    stored = [np.rot90(frame[:, ::-1] if is_mirrored else frame, -degrees // 90).copy() for frame in FRAMES]
    data = video_file(stored, edit=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored))
    assert (watch(data) == FRAMES).all()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_variable_frame_rate_is_sampled_by_time(watch, container):
    # The picture moves for half a second, stands for three, and moves again.
    times_ms = [*range(0, 500, 25), *range(3500, 4000, 25)]
    data = video_file(NUMBERED[:40], 40, container=container, times_ms=times_ms)
    assert numbers_of(watch(data)) == [2, 19, 19, 19, 19, 19, 19, 38]


@pytest.mark.parametrize(("num_frames", "expected"), [(1, [0, 0]), (2, [0, 1]), (3, [0, 1, 2, 2])])
def test_the_last_frame_is_repeated_to_fill_an_item(watch, num_frames, expected):
    assert numbers_of(watch(video_file(NUMBERED[:num_frames]))) == expected


def test_a_clip_that_was_cut_without_coding_it_again_starts_where_a_player_starts(watch):
    data = video_file(NUMBERED[:20], g="10")
    assert numbers_of(watch(remux(data, "mp4", shift=4), **EVERY_FRAME)) == list(range(4, 20))
    assert numbers_of(watch(remux(data, "matroska", skip=4), num_frames=2)) == [10, 19]


def test_a_long_video_is_decoded_in_batches_that_give_the_same_frames(watch, monkeypatch):
    data = video_file(NUMBERED[:21], g="4")
    monkeypatch.setattr(medium, "_BATCH_BYTES", 6 * NUMBERED[0].size)
    assert numbers_of(watch(data, **EVERY_FRAME)) == [*range(21), 20]


@pytest.mark.parametrize(("container", "mux"), [("mp4", {}), ("mp4", {"movflags": "frag_keyframe"}), ("matroska", {})])
def test_a_truncated_video_is_refused(watch, container, mux):
    data = video_file(FRAMES * 10, container=container, mux=mux)
    with pytest.raises(MediaError, match="cut short"):
        watch(data[: len(data) // 2])


def sound_file(container):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), format="fltp", layout="mono")
        frame.rate = 8000
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


REFUSED = {
    "is empty": b"",
    "no video stream": sound_file("mp4"),
    "unknown format; a video must be MP4": sound_file("adts"),
    "PNG image; a video must be": image_file(FRAMES[0]),
    "AVIF image; a video must be": image_file(FRAMES[0], "AVIF"),
    "its codec is ffv1": video_file(FRAMES, container="matroska", codec="ffv1"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_another_kind_of_file_is_named(watch, message):
    with pytest.raises(MediaError, match=message):
        watch(REFUSED[message])


def test_a_playlist_opens_no_file_and_no_url(watch, tmp_path, monkeypatch):
    (tmp_path / "clip.mp4").write_bytes(video_file(FRAMES))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/clip.ts"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in (hls, "ffconcat version 1.0\nfile clip.mp4\n"):
            with pytest.raises(MediaError, match="a playlist"):
                watch(playlist.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_FRAME_PIXELS", 6000, "96 x 64 pixels, over the limit"),
        ("MAX_VIDEO_FRAMES", 59, "more frames than the limit"),
        ("MAX_DECODED_PIXELS", 59 * 64 * 96, "means decoding 60 frames"),
    ],
)
def test_limits_are_checked_before_the_frames_are_decoded(watch, monkeypatch, limit, value, message):
    monkeypatch.setattr(videos, limit, value)
    monkeypatch.setattr(videos, "_decode_frames", lambda *_: pytest.fail("decoded"))
    with pytest.raises(MediaError, match=message):
        watch(video_file(NUMBERED))


def test_a_video_of_too_many_tokens_is_refused(watch):
    with pytest.raises(MediaError, match=r"tokens, over the limit of 262144.*num_frames"):
        watch(video_file(FRAMES), num_frames=2048, size={"shortest_edge": 2**30, "longest_edge": 2**31})


def test_without_pyav_the_error_names_the_extra(watch, monkeypatch):
    data = video_file(FRAMES)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MediaError, match="video extra"):
        watch(data)
