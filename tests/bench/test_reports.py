"""The HTML reports, in a real browser."""

import contextlib
from pathlib import Path

import pytest
from playwright.sync_api import expect

from pdserve.bench.report.plots import Axis
from tests.support.browser import MARKUP, chromium, watched_page


@contextlib.contextmanager
def opened(path):
    # Playwright runs an event loop in this thread, so it starts only once the command has ended its own.
    with chromium() as browser, watched_page(browser) as page:
        page.goto(path.as_uri())
        assert page.requested == [path.as_uri()]
        for drawing in page.locator("figure svg").all():
            assert "nan" not in drawing.inner_html()
        yield page


def test_a_runs_report_has_plots_keeps_text_as_text_and_follows_the_colour_scheme(invoke, server, trace, tmp_path):
    server.models, server.faults = [{"id": MARKUP}], {3: "refuse"}
    path = Path(trace(*[(10 * row, 10 + row, 2 + row % 4) for row in range(20)])).rename(tmp_path / "<b>\udcff.jsonl")
    invoke("--trace", str(path), "--slo-ttft-ms=60000", "--html", str(tmp_path / "run.html"))
    with opened(tmp_path / "run.html") as page:
        assert page.title() == page.locator("h1").inner_text() == f"pdctl bench: {MARKUP}"
        expect(page.get_by_text("<b>\ufffd.jsonl")).to_be_visible()
        expect(page.get_by_text("75.0% of requests had TTFT")).to_be_visible()
        expect(page.get_by_text("5 failed: HTTP 503")).to_be_visible()
        expect(page.locator("figure")).to_have_count(6)
        assert page.locator("figure").nth(2).locator("path.dots").get_attribute("d").count("M") == 15
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")


def test_a_search_that_found_nothing_still_reports_why(invoke, server, tmp_path):
    server.quota = 0
    flags = ["--find-goodput", "--slo-itl-ms=50", "--warmup=0", "--duration=1"]
    invoke(*flags, "--html", str(tmp_path / "search.html"))
    with opened(tmp_path / "search.html") as page:
        expect(page.locator(".headline")).to_contain_text("Goodput: none found")
        expect(page.get_by_text("failed: HTTP 503")).to_be_visible()


@pytest.mark.parametrize(
    ("axis", "values", "ticks"),
    [
        (Axis(""), [0.0], [0, 0.2, 0.4, 0.6, 0.8, 1]),
        (Axis("", target=1000), [120], [0, 200, 400, 600, 800, 1000, 1200]),
        (Axis("", target=1000), [12], [0, 2, 4, 6, 8, 10, 12]),
        (Axis("", whole=True), [2], [0, 1, 2]),
    ],
)
def test_an_axis_has_round_ticks_and_room_for_a_target_in_reach(axis, values, ticks):
    assert axis.ticks(values) == pytest.approx(ticks)
