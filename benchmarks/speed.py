"""The standard loads on pdserve and on its peer, mini-sglang, one after the other on the same GPU.

python -m benchmarks.speed --peer CHECKOUT [--plot docs/design/speed.svg] [flags of pdctl serve]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree.ElementTree import tostring

from benchmarks.loads import DEFAULT_LOADS, LOADS, Figures, measure, worded
from benchmarks.peer import measure_peer
from benchmarks.standard_loads import SampledTarget, over_http, print_short_prompt, serve
from pdserve.bench.load.target import Target
from pdserve.bench.report.markup import tag
from pdserve.bench.report.plots import bars

SHAPES = ("qwen3-8b", "qwen3-0.6b")
# For the 8B on an H100: bytes over 3,018 GB/s, or operations over 720 TFLOP/s.
LIMITS: Figures = {"single": 199, "prefill": 47_700, "step64": 8.6, "batch": 6460}
_STYLE = (
    "svg{background:#fff}text{font:12px sans-serif;fill:#1b1f24}"
    ".pdserve{fill:#2f74d0}.peer{fill:#e08a1e}.limit{fill:#b8bfc8}"
)

Results = dict[str, dict[str, Figures]]  # by shape, and then by what ran it


def speed_ratio(name: str, figure: float, other: float) -> float:
    return other / figure if LOADS[name][0] == "ms" else figure / other


def report(results: Results) -> None:
    for shape, runs in results.items():
        for name, ours in runs["pdserve"].items():
            others = [
                f"{worded(figures[name])} {who} ({speed_ratio(name, ours, figures[name]):.3f} times its speed)"
                for who, figures in runs.items()
                if who != "pdserve"
            ]
            print(f"{shape} {name}: {worded(ours)} {LOADS[name][0]}, against {', '.join(others)}")


def draw(results: Results) -> str:
    """Each load's bars are speeds, as shares of its fastest."""
    rows = []
    for shape, runs in results.items():
        for name, ours in runs["pdserve"].items():
            figures = {who: runs[who][name] for who in ("pdserve", "peer", "limit") if who in runs}
            fastest = max(speed_ratio(name, figure, ours) for figure in figures.values())
            for who, figure in figures.items():
                label, unit = (f"{shape} {name}", f" {LOADS[name][0].split()[-1]}") if who == "pdserve" else ("", "")
                rows.append((label, who, speed_ratio(name, figure, ours) / fastest, f"{who} {worded(figure)}{unit}"))
            rows.append(("", "", 0.0, ""))
    drawing = bars("Speed on the standard loads; longer is faster", rows[:-1])[-1]
    _, _, width, height = map(int, drawing.attrib["viewBox"].split())
    drawing.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "width": "640"}
    drawing.set("viewBox", f"0 -10 {width + 70} {height + 20}")  # The last words of a row overhang.
    drawing.insert(0, tag("style", _STYLE))
    return tostring(drawing, encoding="unicode") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a checkout of sgl-project/mini-sglang")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=DEFAULT_LOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="where to write an SVG")
    options, flags = parser.parse_known_args()
    if not (options.peer / "python" / "minisgl").is_dir():
        parser.error(f"--peer {options.peer} has no folder python/minisgl")
    results: Results = {}
    for shape in options.shapes:
        runs = results.setdefault(shape, {})
        work = (options.loads, options.repeats)
        with serve(shape, flags) as cluster:
            runs["pdserve"] = measure(over_http(Target(cluster.url), shape), *work)
            print_short_prompt(Target(cluster.url), shape)
            if shape == SHAPES[0]:
                print("at temperature 0.7 and top-p 0.9")
                runs |= {"sampled": measure(over_http(SampledTarget(cluster.url), shape), *work), "limit": LIMITS}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs["peer"] = process.submit(measure_peer, options.peer, shape, *work).result()
    report(results)
    if options.plot:
        options.plot.write_text(draw(results))


if __name__ == "__main__":
    main()
