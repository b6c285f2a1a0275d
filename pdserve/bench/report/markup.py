"""Builds the self-contained HTML of reports. Pages are built as element trees, so all text is escaped."""

import base64
import hashlib
import os
from collections.abc import Container, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from pdserve.common.errors import UserError


def tag(name: str, *children: Element | str, **attributes: str | float) -> Element:
    """Makes an element. In attribute names, `class_` stands for `class` and `text_anchor` for `text-anchor`."""
    element = Element(name)
    for key, value in attributes.items():
        text = value if isinstance(value, str) else f"{round(value, 1):g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):  # ElementTree keeps the text that follows a child in that child's tail.
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def table(rows: Sequence[Sequence[str]], *, marked: Container[int] = ()) -> Element:
    """The first row is the header. `marked` has the rows to highlight, where 0 is the row under the header."""
    header, *body_rows = rows
    head = tag("thead", _table_row("th", header))
    body = tag("tbody")
    for number, cells in enumerate(body_rows):
        body.append(_table_row("td", cells, class_="marked" if number in marked else ""))
    return tag("div", tag("table", head, body), class_="card wide")


def _table_row(cell_tag: str, cells: Sequence[str], **attributes: str) -> Element:
    return tag("tr", *(tag(cell_tag, cell) for cell in cells), **attributes)


def facts(pairs: Iterable[tuple[str, str]]) -> Element:
    """Makes a definition list of names and their values."""
    element = tag("dl", class_="card")
    for name, value in pairs:
        element.append(tag("dt", name))
        element.append(tag("dd", value))
    return element


def settings_list(settings: dict[str, object]) -> Element:
    return facts((name, str(value)) for name, value in settings.items() if value is not None)


def document(title: str, *body: Element) -> str:
    style = (files("pdserve.bench.report") / "report.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style),
    )
    page = tag("html", head, tag("body", tag("h1", title), *body), lang="en")
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def check_destination(path: Path, *inputs: Path | None) -> None:
    """Checks that a report can be written to `path`. Call it before a long run, so that a typo does not lose it."""
    if path.is_dir():
        raise UserError(f"--html {path} is a folder; give a file's name")
    if not path.parent.is_dir():
        raise UserError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}: permission denied")
    if path.exists() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise UserError(f"--html {path} would overwrite an input of this command")


def save(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
