"""Defines the standard loads, for any engine."""

import statistics
from collections.abc import Callable

Run = Callable[[int, int, int], float]  # from the number of requests and the tokens in and out of each, to seconds
Figures = dict[str, float]  # by load

LOADS: dict[str, tuple[str, Callable[[Run], float]]] = {
    "single": ("output tok/s", lambda run: 512 / run(1, 128, 512)),
    "prefill": ("input tok/s", lambda run: 16 * 4096 / run(16, 4096, 1)),
    "step64": ("ms", lambda run: (run(64, 1024, 257) - run(64, 1024, 1)) / 256 * 1000),
    "batch": ("output tok/s", lambda run: 256 * 256 / run(256, 1024, 256)),
    "long": ("input tok/s", lambda run: 4 * 32_000 / run(4, 32_000, 32)),
}
DEFAULT_LOADS = ["single", "prefill", "step64", "batch"]


def worded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.2f}"


def measure(run: Run, names: list[str], repeats: int) -> Figures:
    """Prints and returns the medians."""
    run(1, 128, 8)
    run(9, 1024, 8)
    medians = {}
    for name in names:
        unit, load = LOADS[name]
        figures = [load(run) for _ in range(repeats)]
        medians[name] = statistics.median(figures)
        spread = f"(from {min(figures):,.2f} to {max(figures):,.2f})"
        print(f"{f'{name}, {unit}':24}{medians[name]:12,.2f}   {spread}", flush=True)
    return medians
