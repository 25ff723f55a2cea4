"""Headless Chromium that reaches the loopback address and nothing else, and ways to use a page."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support.programs import program

_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def open_page():
    """Start a browser, and yield an empty page of it."""
    path = program("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=_OFFLINE_FLAGS)
        yield browser.new_context(viewport={"width": 1200, "height": 660}).new_page()
        browser.close()


def click_button(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def card_of(page, name):
    """Return the search page's card of the file with this name."""
    return page.locator("#hits li", has=page.get_by_text(name, exact=True))
