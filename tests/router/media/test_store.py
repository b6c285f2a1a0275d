"""The store and its decoder processes, which are real and get real signals."""

import asyncio
import itertools
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from pdserve.router.media import decoder, decoder_pool
from pdserve.router.media.medium import MediaError
from pdserve.router.media.recipes import BICUBIC, ImageRecipe
from pdserve.router.media.store import MediaStore, media_store
from pdserve.router.text.threads import current_tenant
from tests.support.media_files import as_array, image_file, picture, video_file, write_media_model

RECIPE = ImageRecipe(resample=BICUBIC, token_side=32, min_pixels=1024, max_pixels=2**20)
_seeds = itertools.count()


def new_picture():
    return picture(64, 96, next(_seeds))


def decoders():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if decoder.__name__ in child.cmdline()]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def as_tenant(tenant, job):
    current_tenant.set(tenant)
    return await job


async def add_many(store, count):
    await asyncio.gather(*(store.add(image_file(new_picture()), RECIPE) for _ in range(count)))


@pytest.fixture
async def stopped_decoder():
    """The process that takes the next job. It is stopped, so that job stays in flight."""
    await MediaStore().add(image_file(new_picture()), RECIPE)
    process = decoder_pool._idle_processes[-1]
    process.send_signal(signal.SIGSTOP)
    yield process
    process.send_signal(signal.SIGCONT)


async def start_on(process, job):
    task = asyncio.create_task(job)
    await until(lambda: process not in decoder_pool._idle_processes)
    return task


async def test_pixels_come_by_hash_while_any_request_holds_them(processor):
    files = [("image", image_file(new_picture())), ("video", video_file([new_picture() for _ in range(4)]))]
    media = [await processor.prepare(data, kind) for kind, data in files]
    prompt = [processor.placeholders[kind] for kind, _ in files]
    tokens, spans = processor.expand(prompt, media)
    assert sum(medium.num_tokens for medium in media) == sum(span.num_tokens for span in spans) == 18
    with media_store.hold(media):
        other = media_store.hold(media)
        other.release()
        other.release()
        items = [(span, await media_store.pixels(span.hash)) for span in spans]
    assert (tokens, items) == processor.process(prompt, files)
    assert [await media_store.pixels(span.hash) for span in spans] == [None] * 3


async def test_a_tenants_repeated_file_is_decoded_once():
    store = MediaStore()
    data = image_file(new_picture())
    await asyncio.gather(*(store.add(data, RECIPE) for _ in range(5)))
    medium = await store.add(data, RECIPE)
    with store.hold([medium]):
        assert await store.pixels(medium.item_hashes()[0])
    assert store.num_decodes == 1
    other = await as_tenant(7, store.add(data, RECIPE))
    assert other.hash == medium.hash
    assert store.num_decodes == 2


async def test_pixels_that_left_the_cache_are_decoded_again():
    pictures = [new_picture() for _ in range(3)]
    store = MediaStore(pixel_cache_bytes=int(2.5 * pictures[0].size))
    media = [await store.add(image_file(each), RECIPE) for each in pictures]
    with store.hold(media):
        for number, num_decodes in ((2, 3), (1, 3), (0, 4), (1, 4), (2, 5)):
            (item_hash,) = media[number].item_hashes()
            for pixels in await asyncio.gather(store.pixels(item_hash), store.pixels(item_hash)):
                assert (as_array(pixels) == pictures[number]).all()
            assert store.num_decodes == num_decodes


async def test_a_bad_file_fails_alone_and_its_process_goes_on():
    store = MediaStore()
    await store.add(image_file(new_picture()), RECIPE)
    before = decoders()
    with pytest.raises(MediaError, match="PNG image that is damaged"):
        await store.add(image_file(new_picture())[:200], RECIPE)
    await store.add(image_file(new_picture()), RECIPE)
    assert decoders() == before


@pytest.mark.parametrize(("number", "message"), [(signal.SIGSEGV, "crashed its decoder"), (signal.SIGKILL, None)])
async def test_a_crash_fails_one_file_and_a_kill_from_outside_fails_none(stopped_decoder, number, message):
    store = MediaStore()
    task = await start_on(stopped_decoder, store.add(image_file(new_picture()), RECIPE))
    stopped_decoder.send_signal(number)
    stopped_decoder.send_signal(signal.SIGCONT)
    if message:
        with pytest.raises(MediaError, match=message):
            await task
    else:
        assert (await task).num_tokens == 6
    assert not psutil.pid_exists(stopped_decoder.pid)
    assert (await store.add(image_file(new_picture()), RECIPE)).num_tokens == 6


async def test_a_file_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setitem(decoder_pool.MAX_DECODE_S, "image", 1e-5)
    with pytest.raises(MediaError, match="s to decode"):
        await MediaStore().add(image_file(picture(512, 512)), RECIPE)


async def test_a_videos_process_is_killed_when_its_last_request_leaves(processor, stopped_decoder):
    task = await start_on(stopped_decoder, processor.prepare(video_file([new_picture()]), "video"))
    task.cancel()
    await until(lambda: not psutil.pid_exists(stopped_decoder.pid))
    assert task.cancelled()


async def test_one_tenants_files_hold_up_neither_another_tenant_nor_a_node():
    store = MediaStore(pixel_cache_bytes=0)
    held = await store.add(image_file(new_picture()), RECIPE)
    while len(decoder_pool._idle_processes) < 2:
        await add_many(store, 8)
    decodes_before = store.num_decodes
    stopped = decoder_pool._idle_processes[-2:]
    for process in stopped:
        process.send_signal(signal.SIGSTOP)
    try:
        flood = await start_on(stopped[0], add_many(store, 20))
        await as_tenant(7, store.add(image_file(new_picture()), RECIPE))
        with store.hold([held]):
            assert await store.pixels(held.item_hashes()[0])
        assert store.num_decodes == decodes_before + 2
        assert len(decoders()) <= 9
    finally:
        for process in stopped:
            process.send_signal(signal.SIGCONT)
    await flood


async def test_new_images_and_those_decoded_again_share_four_processes(monkeypatch):
    threads = set()

    def wait(run):
        threads.add(threading.current_thread())
        time.sleep(0.02)

    monkeypatch.setattr(decoder_pool._Run, "wait", wait)
    jobs = [
        as_tenant(tenant, decoder_pool.decode_in_child(b"", RECIPE, is_again=is_again))
        for tenant in range(6)
        for is_again in (False, True)
    ]
    await asyncio.gather(*jobs)
    assert len(threads) <= 4  # A thread has one process at a time.


_ROUTER = """
import asyncio, pathlib, sys, psutil, tokenizers
from pdserve.common.hub.download import ModelFiles
from pdserve.router.media.processor import MediaProcessor
files = ModelFiles(pathlib.Path(sys.argv[1]), "")
processor = MediaProcessor.load(files, tokenizers.Tokenizer.from_str(files.read_tokenizer()))
assert not psutil.Process().children()
asyncio.run(processor.prepare((files.folder / "image").read_bytes(), "image"))
assert not {"PIL", "av"} & sys.modules.keys()
print(flush=True)
input()
"""


async def test_a_decoder_starts_on_first_need_without_secrets_and_dies_with_its_router(tmp_path, monkeypatch):
    monkeypatch.setenv("PDCTL_API_KEY", "secret")
    (write_media_model(tmp_path, "qwen3_vl") / "image").write_bytes(image_file(new_picture()))
    with subprocess.Popen(
        [sys.executable, "-c", _ROUTER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as router:
        assert router.stdout.readline()
        (child,) = psutil.Process(router.pid).children()
        assert "secret" not in child.environ().values()
        child.suspend()  # Like a busy process, it does not see its input close.
        router.kill()
    await until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("other_is_in_flight", [False, True])
async def test_a_tenant_is_not_spared_a_decode_by_anothers_pixels(other_is_in_flight):
    store = MediaStore(pixel_cache_bytes=30_000)  # It has room for one picture.
    data = image_file(new_picture())
    own = await as_tenant(1, store.add(data, RECIPE))
    await as_tenant(1, add_many(store, 1))
    others = await as_tenant(2, store.add(data, RECIPE))
    with store.hold([others] if other_is_in_flight else []), store.hold([own]):
        assert await store.pixels(own.item_hashes()[0])
    assert store.num_decodes == 4
