"""The live page in a real browser."""

import pytest
from playwright.sync_api import expect

from pdserve.common.registry.records import Assignment, Event
from pdserve.common.settings import Role, RouterSettings
from tests.router.live.rig import TOKEN, Rig
from tests.support.browser import MARKUP, chromium, watched_page

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def rig():
    with Rig().serving() as rig:
        yield rig


def log_in(page, rig, token=TOKEN):
    page.goto(f"{rig.url}/ui")
    page.get_by_label("Admin token").fill(token)
    page.get_by_role("button", name="Open").click()


def legend(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title)).locator(".legend")


def test_nothing_shows_without_the_token_and_the_token_is_in_no_url(page, rig):
    rig.add("node-secret", "mixed")
    rig.tick()
    log_in(page, rig, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    assert "node-secret" not in page.content()
    assert [page.request.get(f"{rig.url}/admin/{route}").status for route in ("live", "live/key")] == [401, 401]
    log_in(page, rig)
    expect(page.get_by_role("cell", name="node-secret")).to_be_visible()
    page.reload()
    expect(page.get_by_role("cell", name="node-secret")).to_be_visible()
    assert {url.partition("?since=")[0] for url in page.requested} == {f"{rig.url}/ui", f"{rig.url}/admin/live"}
    assert not any("admin%27s" in url or "admin's" in url for url in page.requested)


def test_a_page_opened_late_shows_the_past_and_then_follows(page, rig):
    moved = rig.add("node-a", "prefill", waiting=7)
    rig.add("node-b", "decode", backend="sim", running=12, kv_blocks_in_use=420)
    rig.tick(100)
    moved.assignment = Assignment(Role.DECODE)
    rig.events.recent.append(Event(rig.time, "plan", "one more decode node", {"kv_use": 0.93}))
    rig.tick(100)
    log_in(page, rig)
    rows = page.locator("#nodes tr")
    expect(rows.first.locator("rect")).to_have_class(["area prefill", "area decode"])
    expect(rows.last).to_contain_text("node-bsimulated")
    expect(rows.last.locator(".number")).to_have_text(["12", "0", "42%"])
    expect(page.locator("#simulated")).to_contain_text("1 of 2 nodes")
    expect(page.locator("#decisions")).to_contain_text("one more decode nodekv_use 0.93")
    expect(page.locator(".decision")).to_have_count(1)
    expect(legend(page, "Nodes by role")).to_contain_text("prefill 0decode 2")
    page.get_by_role("img", name="Nodes by role").hover(position={"x": 200, "y": 50})
    expect(legend(page, "Nodes by role")).to_contain_text("prefill 1decode 1")
    page.mouse.move(0, 0)

    moved.unreachable = "it died"
    rig.latencies.first_token(rig.time, 1.5)
    rig.latencies.ended(rig.time, 1.5, [0.01], failed=False)
    rig.tick()
    expect(rows.first.locator("rect")).to_have_class(["area prefill", "area decode", "area fault"])
    expect(page.locator("#tiles .bad")).to_have_text(["0%", "1.5 s"])
    expect(legend(page, "Time to first token")).to_contain_text("p90 1.5 starget 1 s")


def test_names_and_messages_stay_text(page, rig):
    rig.add(MARKUP, "mixed", pod=MARKUP, model=MARKUP)
    rig.events.recent.extend([Event(rig.time + 1, "plan", MARKUP, {MARKUP: 1}), Event(rig.time, MARKUP, MARKUP)])
    rig.tick()
    log_in(page, rig)
    for place in ("#models", "#nodes", "#decisions", "#events"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert "default-src 'none'" in page.request.get(f"{rig.url}/ui").headers["content-security-policy"]


def test_a_thousand_nodes_are_paged_filtered_and_sorted(page, rig):
    for number in range(1000):
        rig.add(f"node-{number}", "prefill" if number % 4 else "decode", running=number % 700)
    rig.tick(3)
    log_in(page, rig)
    rows = page.locator("#nodes tr")
    expect(rows).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(rows.first).to_contain_text("node-50")
    page.get_by_label("Filter the nodes").fill("decode")
    page.get_by_label("Order of the nodes").select_option("load")
    expect(page.locator("#shown")).to_contain_text("50 of 250 nodes")
    expect(rows.first).to_contain_text("node-696")


def test_a_lost_router_is_told_of_and_its_successor_is_followed(page):
    with Rig().serving() as first:
        first.add("node-old", "mixed")
        first.tick(5)
        log_in(page, first)
        expect(page.locator("#nodes")).to_contain_text("node-old")
    expect(page.get_by_role("status")).to_contain_text("No answer from the router")
    second = Rig(RouterSettings())
    second.add("node-new", "mixed")
    second.tick()
    with second.serving(first.port):
        expect(page.locator("#nodes")).to_contain_text("node-new")
        expect(page.locator("#decisions")).to_contain_text("The planner is off")
        expect(page.get_by_role("status")).to_have_text("Live")
