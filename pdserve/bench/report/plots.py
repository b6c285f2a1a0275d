"""Draws the plots of reports as inline SVG, whose colours come from report.css."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

from pdserve.bench.report.markup import tag
from pdserve.common.arithmetic import ceil_div

_WIDTH = 520
_HEIGHT = 270
# The edges of the plotting area, in pixels.
_LEFT = 54
_RIGHT = 505
_TOP = 22
_BOTTOM = 228
_MAX_POINTS = 1500
_MAX_TICK_STEPS = 6
_MAX_LARGE_DOTS = 24


@dataclass(frozen=True)
class Series:
    name: str
    colour: str  # The name of a class in report.css.
    points: Sequence[tuple[float, float]]
    shape: Literal["line", "dots", "joined dots", "area"] = "line"


@dataclass(frozen=True)
class Axis:
    label: str
    target: float = math.inf  # A finite target is drawn as a dashed line.
    top: float | None = None  # A fixed upper end. Without it, the axis fits the values.
    whole: bool = False  # Whether the ticks must be whole numbers.

    def ticks(self, values: Sequence[float]) -> list[float]:
        """Returns round numbers from 0 to beyond the values. A far target is left out, as it would flatten the plot."""
        highest = max(values, default=0) or 1
        if self.top:
            highest = self.top
        elif self.target < 20 * highest:
            highest = max(highest, 1.05 * self.target)
        power = 10 ** math.floor(math.log10(highest / _MAX_TICK_STEPS))
        step = next(power * factor for factor in (1, 2, 5, 10) if _MAX_TICK_STEPS * power * factor >= highest)
        if self.whole:
            step = max(step, 1)
        num_steps = math.ceil(highest / step - 1e-9)
        return [step * count for count in range(num_steps + 1)]


def plot(title: str, x_axis: Axis, y_axis: Axis, all_series: Sequence[Series]) -> Element:
    all_series = [series for series in all_series if series.points]
    all_points = [point for series in all_series for point in series.points]
    x_ticks = x_axis.ticks([x for x, _ in all_points])
    y_ticks = y_axis.ticks([y for _, y in all_points])

    def x_pixel(x: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]

    def y_pixel(y: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1]

    parts = [
        tag("text", x_axis.label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 5, text_anchor="middle"),
        tag("text", y_axis.label, x=0, y=10),
    ]
    for y in y_ticks:
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y_pixel(y), y2=y_pixel(y), class_="grid"))
        parts.append(tag("text", f"{y:,.10g}", x=_LEFT - 6, y=y_pixel(y) + 4, text_anchor="end"))
    for x in x_ticks:
        parts.append(tag("text", f"{x:,.10g}", x=x_pixel(x), y=_BOTTOM + 17, text_anchor="middle"))

    # Every series is thinned by the same stride, so that their densities can still be compared.
    stride = ceil_div(len(all_points), _MAX_POINTS)
    for series in all_series:
        thinned = [*series.points[:-1:stride], series.points[-1]]
        parts += _draw_series(series, [f"{x_pixel(x):.1f},{y_pixel(y):.1f}" for x, y in thinned])

    target_lines = []
    if x_axis.target <= x_ticks[-1]:
        target_lines.append(f"M{x_pixel(x_axis.target):.1f},{_TOP}V{_BOTTOM}")
    if y_axis.target <= y_ticks[-1]:
        target_lines.append(f"M{_LEFT},{y_pixel(y_axis.target):.1f}H{_RIGHT}")
    parts += [tag("path", d=line, class_="target") for line in target_lines]

    legend = [(series.name, series.colour) for series in all_series]
    if target_lines:
        legend.append(("target", "dashed"))
    return _figure(title, legend=legend if len(legend) > 1 else [], height=_HEIGHT, parts=parts)


def _draw_series(series: Series, points: list[str]) -> list[Element]:
    """`points` are "x,y" in pixels. In a path, `h0` is a line of no length, which the round line cap makes a dot."""
    paths = []
    polyline = "L".join(points)
    if series.shape == "area":
        paths.append(tag("path", d=f"M{_LEFT},{_BOTTOM}L{polyline}V{_BOTTOM}Z", class_=f"area {series.colour}"))
    if series.shape in ("line", "joined dots"):
        paths.append(tag("path", d=f"M{polyline}h0", class_=f"line {series.colour}"))
    if series.shape in ("dots", "joined dots"):
        style = "dots" if len(points) <= _MAX_LARGE_DOTS else "dots small"
        dots = "".join(f"M{point}h0" for point in points)
        paths.append(tag("path", d=dots, class_=f"{style} {series.colour}"))
    return paths


def bars(title: str, rows: Sequence[tuple[str, str, float, str]]) -> Element:
    """Draws a horizontal bar chart. Each row is a name, a colour, a length and the label after the bar."""
    left = 150
    max_width = 280
    row_height = 21
    longest = max((length for _, _, length, _ in rows), default=0) or 1
    parts = []
    for number, (name, colour, length, label) in enumerate(rows):
        y = row_height * number
        width = max_width * length / longest
        parts += [
            tag("text", name, x=left - 8, y=y + 14, text_anchor="end"),
            tag("rect", x=left, y=y + 3, width=width, height=row_height - 6, rx=2, class_=colour),
            tag("text", label, x=left + width + 6, y=y + 14),
        ]
    return _figure(title, legend=[], height=row_height * len(rows), parts=parts)


def gallery(*figures: Element) -> Element:
    return tag("div", *figures, class_="gallery")


def _figure(title: str, *, legend: list[tuple[str, str]], height: float, parts: list[Element]) -> Element:
    keys = [tag("span", name, class_=f"key {colour}") for name, colour in legend]
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), tag("p", *keys, class_="legend"), drawing, class_="card")
