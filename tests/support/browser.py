"""A real Chromium, which may reach loopback only."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
# Shows as text where text is handled rightly, and makes an element where it is not.
MARKUP = '</title></svg><i id="injected">"a" & \'b\'</i>'


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=path, args=_FLAGS)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def watched_page(browser, **options):
    """A page that lists the URLs which it `requested`. A script's error, or a breach of its policy, fails the test."""
    with contextlib.closing(browser.new_context(**options)) as context:
        page, problems = context.new_page(), []
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        yield page
        assert problems == []
        assert page.locator("#injected").count() == 0
