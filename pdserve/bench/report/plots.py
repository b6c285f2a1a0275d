"""Draws the plots of reports as inline SVG, whose colours come from report.css."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

from pdserve.bench.report.markup import tag

_WIDTH = 520
_HEIGHT = 270
_LEFT = 54
_RIGHT = 505
_TOP = 22
_BOTTOM = 228
_MOST_POINTS = 1500


@dataclass(frozen=True)
class Series:
    name: str
    colour: str  # a class of report.css
    points: Sequence[tuple[float, float]]
    shape: Literal["line", "dots", "joined dots", "area"] = "line"


@dataclass(frozen=True)
class Axis:
    label: str
    target: float = math.inf  # drawn as a dashed line
    top: float | None = None
    whole: bool = False

    def ticks(self, values: Sequence[float]) -> list[float]:
        """Round numbers from 0 to past the values. A target far beyond them is left out, as it would flatten them."""
        highest = max(values, default=0) or 1
        highest = self.top or max(highest, 1.05 * self.target if self.target < 20 * highest else 0)
        power = 10 ** math.floor(math.log10(highest / 6))
        step = next(power * factor for factor in (1, 2, 5, 10) if 6 * power * factor >= highest)
        step = max(step, 1) if self.whole else step
        return [step * count for count in range(math.ceil(highest / step - 1e-9) + 1)]


def plot(title: str, x_axis: Axis, y_axis: Axis, series: Sequence[Series]) -> Element:
    series = [one for one in series if one.points]
    x_ticks = x_axis.ticks([x for one in series for x, _ in one.points])
    y_ticks = y_axis.ticks([y for one in series for _, y in one.points])

    def across(x: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]

    def up(y: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1]

    parts = [
        tag("text", x_axis.label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 5, text_anchor="middle"),
        tag("text", y_axis.label, x=0, y=10),
    ]
    for y in y_ticks:
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=up(y), y2=up(y), class_="grid"))
        parts.append(tag("text", f"{y:,.10g}", x=_LEFT - 6, y=up(y) + 4, text_anchor="end"))
    parts += [tag("text", f"{x:,.10g}", x=across(x), y=_BOTTOM + 17, text_anchor="middle") for x in x_ticks]
    # Every series is thinned alike, so that their densities can still be compared.
    stride = math.ceil(sum(len(one.points) for one in series) / _MOST_POINTS)
    for one in series:
        points = [f"{across(x):.1f},{up(y):.1f}" for x, y in [*one.points[:-1:stride], one.points[-1]]]
        if one.shape == "area":
            outline = f"M{_LEFT},{_BOTTOM}L{'L'.join(points)}V{_BOTTOM}Z"
            parts.append(tag("path", d=outline, class_=f"area {one.colour}"))
        if one.shape in ("line", "joined dots"):
            parts.append(tag("path", d=f"M{'L'.join(points)}h0", class_=f"line {one.colour}"))
        if one.shape in ("dots", "joined dots"):
            size = "dots" if len(points) < 25 else "dots small"
            parts.append(tag("path", d="".join(f"M{point}h0" for point in points), class_=f"{size} {one.colour}"))
    targets = []
    if x_axis.target <= x_ticks[-1]:
        targets.append(f"M{across(x_axis.target):.1f},{_TOP}V{_BOTTOM}")
    if y_axis.target <= y_ticks[-1]:
        targets.append(f"M{_LEFT},{up(y_axis.target):.1f}H{_RIGHT}")
    parts += [tag("path", d=path, class_="target") for path in targets]
    keys = [(one.name, one.colour) for one in series] + [("target", "dashed")] * bool(targets)
    return _figure(title, keys if len(keys) > 1 else [], _HEIGHT, parts)


def bars(title: str, rows: Sequence[tuple[str, str, float, str]]) -> Element:
    """Each row is a name, a colour, a length and the words after the bar."""
    left = 150
    room = 280
    pitch = 21
    longest = max((length for _, _, length, _ in rows), default=0) or 1
    parts = []
    for number, (name, colour, length, words) in enumerate(rows):
        y = pitch * number
        width = room * length / longest
        parts += [
            tag("text", name, x=left - 8, y=y + 14, text_anchor="end"),
            tag("rect", x=left, y=y + 3, width=width, height=pitch - 6, rx=2, class_=colour),
            tag("text", words, x=left + width + 6, y=y + 14),
        ]
    return _figure(title, [], pitch * len(rows), parts)


def gallery(*figures: Element) -> Element:
    return tag("div", *figures, class_="gallery")


def _figure(title: str, keys: list[tuple[str, str]], height: float, parts: list[Element]) -> Element:
    legend = tag("p", *(tag("span", name, class_=f"key {colour}") for name, colour in keys), class_="legend")
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), legend, drawing, class_="card")
