"""Images over HTTP against one mixed node, with random weights, and what the encoder costs text.

    python -m benchmarks.images [--shape qwen3-vl-8b] [--text-shape qwen3-8b] [flags of pdctl serve]

Every request has a new JPEG, so none is found in a cache. The text shape is served afterwards, for comparison.
"""

import argparse
import base64
import io
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import uvloop
from PIL import Image

from benchmarks.loads import LOADS, Figures, measure
from benchmarks.shapes import SHAPES
from benchmarks.standard_loads import over_http, serve
from pdserve.bench.load.client import drive
from pdserve.bench.load.requests import Request
from pdserve.bench.load.summary import Summary, summarize
from pdserve.bench.load.target import Target

_QUESTION = "Describe this image."
_LONE_REQUESTS = 11
_DECODED_TOKENS = 256


@dataclass(frozen=True)
class ImageTarget(Target):
    """A request's prompt is the index of its image."""

    image_urls: Sequence[str] = ()

    def encode(self, request: Request) -> bytes:
        image = {"type": "image_url", "image_url": {"url": self.image_urls[request.prompt[0]]}}
        message = {"role": "user", "content": [image, {"type": "text", "text": _QUESTION}]}
        return msgspec.json.encode(msgspec.json.decode(super().encode(request)) | {"messages": [message]})


def random_image_url(side: int) -> str:
    """Smooth noise at this scale makes a file about as large as a photograph's."""
    noise = np.random.default_rng().integers(0, 256, (side // 8, side // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).resize((side, side), Image.Resampling.BILINEAR).save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def send_images(url: str, *, count: int, side: int, output_len: int) -> Summary:
    target = ImageTarget(url, chat=True, image_urls=[random_image_url(side) for _ in range(count)])
    requests = [Request(at_s=0.0, prompt=[index], max_tokens=output_len) for index in range(count)]
    outcomes = uvloop.run(drive(target, requests))
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise SystemExit(f"{len(errors)} requests failed: {errors[0]}")
    return summarize(outcomes)


def print_figures(name: str, figures: list[float]) -> None:
    spread = f"(from {min(figures):,.2f} to {max(figures):,.2f})"
    print(f"{name:24}{statistics.median(figures):12,.2f}   {spread}", flush=True)


def measure_images(url: str, *, count: int, side: int, repeats: int) -> None:
    def first_token_ms() -> float:
        time.sleep(0.05)
        return send_images(url, count=1, side=side, output_len=4).ttft_ms.p50

    print(f"{'TTFT, first image, ms':24}{first_token_ms():12,.2f}   (it starts the router's decoder)")
    print_figures("TTFT of an image, ms", [first_token_ms() for _ in range(_LONE_REQUESTS)])
    bursts = [send_images(url, count=count, side=side, output_len=1) for _ in range(repeats)]
    print_figures(f"{count} images, a second", [count / burst.duration_s for burst in bursts])
    answers = [send_images(url, count=1, side=side, output_len=1 + _DECODED_TOKENS) for _ in range(repeats)]
    decoding_s = [answer.duration_s - answer.ttft_ms.p50 / 1000 for answer in answers]
    print_figures("after an image, tok/s", [_DECODED_TOKENS / each for each in decoding_s])


def print_comparison(figures: Figures, text_figures: Figures, text_shape: str) -> None:
    print(f"text, as a ratio to {text_shape}")
    for name, figure in figures.items():
        unit, _ = LOADS[name]
        print(f"{f'{name}, {unit}':24}{figure / text_figures[name]:12.3f}")


def main() -> None:
    multimodal_shapes = [name for name, config in SHAPES.items() if "vision_config" in config]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=multimodal_shapes, default="qwen3-vl-8b")
    parser.add_argument("--text-shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--side", type=int, default=1024, help="of an image, in pixels")
    parser.add_argument("--count", type=int, default=64, help="of the requests that are sent at once")
    parser.add_argument(
        "--loads", nargs="*", choices=LOADS, default=["single", "step64", "prefill"], help="of text; may be none"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    with serve(options.shape, flags) as cluster:
        measure_images(cluster.url, count=options.count, side=options.side, repeats=options.repeats)
        if not options.loads:
            return
        figures = measure(over_http(Target(cluster.url), options.shape), options.loads, options.repeats)
    with serve(options.text_shape, flags) as cluster:
        text_figures = measure(over_http(Target(cluster.url), options.text_shape), options.loads, options.repeats)
    print_comparison(figures, text_figures, options.text_shape)


if __name__ == "__main__":
    main()
