"""The live page of a real router, reached as a user would reach it."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, watched_page
from tests.support.client import wait_until
from tests.support.cluster import pdctl, up


@pytest.mark.slow
def test_the_link_shows_real_traffic_and_a_role_change_and_can_do_nothing_else(tmp_path, tiny_model):
    flags = [f"--model={tiny_model}", "--backend=sim", "--prefill=1", "--decode=2", "--api-key=for-clients"]
    with up(tmp_path, *flags) as endpoint, chromium() as browser, watched_page(browser) as page:
        expect.set_options(timeout=30_000)
        link = pdctl("ui", f"--url={endpoint.url}").stdout.strip()
        key = link.removeprefix(f"{endpoint.url}/ui#key=")
        page.goto(link)
        expect(page.locator("#simulated")).to_contain_text("3 of 3 nodes")
        assert page.url == f"{endpoint.url}/ui"

        bench = pdctl("bench", f"--url={endpoint.url}", "--api-key=for-clients", "--vocab-size=250", "--input-len=64")
        assert bench.returncode == 0, bench.stderr
        expect(page.locator("#tiles")).to_contain_text(re.compile(r"First token, p90[\d.]+ m?s.*Gap, p90[\d.]+ m?s"))
        moved = endpoint.node("decode")["id"]
        endpoint.set_role(moved, "mixed")
        expect(page.locator("#nodes tr", has_text=moved).locator("rect").last).to_have_class("area mixed")
        expect(page.locator("#events")).to_contain_text(f"{moved} changes from decode to mixed")

        for secret, route in [
            (key, "admin/status"),
            (key, "admin/live/key"),
            (key, "v1/models"),
            ("for-clients", "admin/live"),
        ]:
            assert (
                page.request.get(f"{endpoint.url}/{route}", headers={"Authorization": f"Bearer {secret}"}).status == 401
            )
        assert key not in endpoint.process.log


@pytest.mark.slow
def test_the_latencies_are_those_of_every_worker(tmp_path, tiny_model):
    with up(tmp_path, f"--model={tiny_model}", "--backend=sim", "--workers=3") as endpoint:
        endpoint.process.expect("(?s)is serving, as.*is serving, as")
        flags = ["--vocab-size=250", "--input-len=8", "--output-len=2", "--num-prompts=60"]
        assert pdctl("bench", f"--url={endpoint.url}", *flags).returncode == 0
        wait_until(lambda: any(sample["latency"]["ended"] == 60 for sample in endpoint.admin.call("live")["samples"]))
