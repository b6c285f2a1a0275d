"""What a burst of phone photos costs a router, with `sim` nodes that have the H100 profile's step times.

    python -m benchmarks.photos [--photos 100] [--keys 1]

All photos have 12 megapixels and an orientation tag, are different files, and are sent at once as data URLs. The model
has Qwen3-VL's preprocessing, which keeps their size. Another client streams text meanwhile. It exits with 1 if a
request fails, if the router and its decoders take over 2 GiB, or if the router's event loop is held for over 100 ms.
"""

import argparse
import asyncio
import base64
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from PIL import ExifTags, Image

from benchmarks.hostile_requests import CHAT
from benchmarks.isolation import MAX_HOLD_S, peak_memory_mb, watch_loop
from benchmarks.shapes import random_prompt, write_shape
from pdserve.router.media import decoder
from tests.support.cluster import up
from tests.support.media_files import image_file

MAX_MEMORY_MIB = 2048
HEIGHT = 3000
WIDTH = 4000
PHOTO_TOKENS = 94 * 125


def make_photo() -> bytes:
    """Returns a JPEG with about as many bytes as a phone's, and a length that base64 need not pad."""
    random = np.random.default_rng(0)
    scene = Image.fromarray(random.integers(0, 230, (HEIGHT // 20, WIDTH // 20, 3), np.uint8)).resize((WIDTH, HEIGHT))
    grain = random.integers(0, 12, (HEIGHT, WIDTH, 1), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = image_file(np.asarray(scene) + grain, "JPEG", quality=92, exif=exif)
    return data + bytes(-len(data) % 3)


async def ask(http: aiohttp.ClientSession, photo_base64: bytes, number: int, key: str) -> str:
    """Returns "answered", or what went wrong. Bytes after the picture's end make each photo another file."""
    content = [{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,@"}}]
    head, tail = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 8}).encode().split(b"@")
    pieces = [head, photo_base64, base64.b64encode(number.to_bytes(3)), tail]

    async def body():
        for piece in pieces:
            for start in range(0, len(piece), 2**18):
                yield piece[start : start + 2**18]

    headers = {"content-length": str(sum(map(len, pieces))), "authorization": f"Bearer {key}"}
    async with http.post(CHAT, data=body(), headers=headers) as response:
        reply = await response.json()
    if response.status != 200:
        return f"{response.status}: {reply['error']['message']}"
    image_tokens = reply["usage"]["prompt_tokens_details"]["image_tokens"]
    return "answered" if image_tokens == PHOTO_TOKENS else f"answered with {image_tokens} image tokens"


async def stream_text(http: aiohttp.ClientSession, times_s: list[float]) -> None:
    body = {"prompt": random_prompt(8), "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    async with http.post("/v1/completions", json=body, headers={"authorization": "Bearer text"}) as response:
        response.raise_for_status()
        async for _ in response.content.iter_any():
            times_s.append(time.monotonic())


async def burst(url: str, photo: bytes, options: argparse.Namespace) -> tuple[Counter[str], list[float]]:
    """Returns how the requests ended, and when the other client got its tokens."""
    photo_base64 = base64.b64encode(photo)
    times_s: list[float] = []
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as http:
        streaming = asyncio.create_task(stream_text(http, times_s))
        await asyncio.sleep(1)
        asking = [
            ask(http, photo_base64, number, f"photos-{number % options.keys}") for number in range(options.photos)
        ]
        results = Counter(await asyncio.gather(*asking))
        if streaming.done():
            streaming.result()
        streaming.cancel()
    return results, times_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=100)
    parser.add_argument("--keys", type=int, default=1, help="How many API keys share the photos.")
    options = parser.parse_args()
    photo = make_photo()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = [{"key": key} for key in ("text", *(f"photos-{number}" for number in range(options.keys)))]
        (folder / "keys.yaml").write_text(json.dumps({"version": 1, "keys": keys}))
        model = write_shape("qwen3-vl-8b", name)
        flags = [f"--model={model}", "--backend=sim", f"--api-keys-file={folder / 'keys.yaml'}"]
        longest_hold_s, env = watch_loop(folder)
        with up(folder, *flags, "--prefill=1", "--decode=1", "--mixed=0", env=env) as router:
            process = psutil.Process(router.process.popen.pid)
            longest_hold_s[0] = 0.0
            began = time.monotonic()
            results, times_s = asyncio.run(burst(router.url, photo, options))
            took_s = time.monotonic() - began
            hold_s = longest_hold_s[0]
            # The peaks need not fall at one time, so their sum is an upper bound.
            decoders = [child for child in process.children() if decoder.__name__ in child.cmdline()]
            peaks_mib = [peak_memory_mb(each.pid) * 1e6 / 2**20 for each in (process, *decoders)]
    print(f"{options.photos} photos of {len(photo) / 1e6:.1f} MB took {took_s:.0f} s: {dict(results)}")
    print(f"peak memory: {sum(peaks_mib):.0f} MiB, in the router ({peaks_mib[0]:.0f}) and {len(decoders)} decoders")
    print(f"longest hold on the event loop: {1000 * hold_s:.0f} ms of CPU time")
    print(f"longest wait for the other stream's next token, nodes included: {1000 * np.diff(times_s).max():.0f} ms")
    is_met = results["answered"] == options.photos and sum(peaks_mib) <= MAX_MEMORY_MIB and hold_s <= MAX_HOLD_S
    sys.exit(0 if is_met else "missed")


if __name__ == "__main__":
    main()
