"""The search page in headless Chromium."""

import base64
import os

import pytest
from playwright.sync_api import expect

STORED_FILES = 7
DROP_IMAGE_SCRIPT = """(base64) => {
    const dataTransfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    dataTransfer.items.add(new File([bytes], "red.png"));
    dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""
HAVE_ENOUGH_DATA = 4  # a video's `readyState`


@pytest.fixture
def page(blank_page, site):
    blank_page.goto(site.url)
    return blank_page


def search(page, words):
    page.fill("#words", words)
    page.press("#words", "Enter")
    expect(page.locator("#hits li")).to_have_count(STORED_FILES)


def test_names_and_queries_stay_text_and_thumbnails_load(page, site):
    search(page, "<b>a dog</b>")
    expect(page.locator("#status")).to_contain_text("<b>a dog</b>")
    expect(page.get_by_text(site.name_with_markup)).to_be_visible()
    for image in page.locator("#hits img").all():
        expect(image).not_to_have_js_property("naturalWidth", 0)
    assert page.title() == "“<b>a dog</b>” – reelvec"  # the name's script would have changed it
    assert page.locator("#hits img").count() == STORED_FILES
    assert page.locator("b").count() == 0


def test_files_with_any_name_are_shown_and_play(page, site, odd_files):
    page.goto(f"{site.url}/?q=a")
    for api_path in odd_files:
        card = page.locator("#hits li", has_text=os.path.basename(api_path))
        card.locator(".picture").click()
        expect(card.locator("img")).to_have_js_property("naturalWidth", 64)
        expect(page.locator("video")).to_have_js_property("videoWidth", 64)
        expect(page.locator("#playing")).to_have_text(api_path)
        page.keyboard.press("Escape")


def test_a_dropped_image_finds_a_moment_that_plays_from_there(page, site):
    page.evaluate(DROP_IMAGE_SCRIPT, base64.b64encode(site.red_image.read_bytes()).decode())
    first = page.locator("#hits li").first
    expect(first).to_contain_text("long.mp4")
    first.locator(".picture").click()
    expect(page.locator("video")).to_have_js_property("readyState", HAVE_ENOUGH_DATA)
    assert 66 <= page.locator("video").evaluate("(video) => video.currentTime") < 99


def test_an_old_codec_gets_a_preview(page):
    search(page, "a dog")
    page.locator("#hits li", has_text="old.avi").locator(".picture").click()
    expect(page.locator("#playing")).to_contain_text("preview")
    expect(page.locator("video")).to_have_js_property("videoWidth", 64)
    page.keyboard.press("Escape")
    expect(page.locator("video")).to_have_count(0)


def test_back_returns_from_similar_files_to_the_words(page):
    search(page, "a dog")
    page.locator("#hits li", has_text="old.avi").get_by_text("Find similar").click()
    expect(page.locator("#hits li").first).to_contain_text("1.000")
    page.go_back()
    expect(page.locator("#words")).to_have_value("a dog")


def test_a_closed_player_stops_waiting_for_its_preview(page):
    page.route("**/preview*", lambda route: None)  # never answered
    search(page, "a dog")
    with page.expect_request("**/preview*"):
        page.locator("#hits li", has_text="old.avi").locator(".picture").click()
    with page.expect_event("requestfailed", lambda request: "/preview" in request.url):
        page.get_by_text("Close").click()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("<b>camra=one", "operator '<'"),
        ("camra=one", "key 'camra'"),
        ("camera>=1", "operator '>='"),
    ],
)
def test_a_filter_that_cannot_be_met_is_named(page, where, message):
    page.fill("#words", "a dog")
    page.fill("#where", where)
    page.press("#where", "Enter")
    expect(page.locator("#status")).to_contain_text(message)
    expect(page.locator("#filters")).to_have_text(f"{where} ×")


def test_the_filters_in_an_address_hold(page, site):
    page.goto(f"{site.url}/?q=a&where=camera=one&where=tags=y")
    expect(page.locator("#hits .file")).to_have_text(["a.mp4"])
