"""The search page says what has gone wrong, and goes on once that has passed."""

import pytest
from playwright.sync_api import expect

from reelvec.serve.middleware import SESSION_COOKIE
from support.browser import card_of, click_button

pytestmark = pytest.mark.slow

MOVED = "has moved, changed or gone"
LAPSED = "Your key has lapsed"
DOWN = "The server is down"


@pytest.fixture
def page(library_page, library):
    """The page after a search that finds the clip first."""
    library_page.goto(f"{library.url}/?like={library.id_of('clip.mp4')}")
    expect(library_page.locator("#hits li")).to_have_count(24)
    return library_page


@pytest.fixture
def moved_clip(page, library):
    """Move the clip out of its folder, after the page has shown it."""
    expect(card_of(page, "clip.mp4").locator("img").first).to_have_js_property("naturalWidth", 64)
    clip = library.media / "clip.mp4"
    elsewhere = clip.rename(library.folder / "clip.mp4")
    yield
    elsewhere.rename(clip)


def let_key_lapse(page, library):
    """Give the tab the cookie of a key that the server no longer has."""
    page.context.add_cookies([{"name": SESSION_COOKIE, "value": "old", "url": library.url}])


def sign_in(page, library):
    page.fill("#key", library.key)
    page.press("#key", "Enter")


def refuse_connection(route):
    route.abort("connectionrefused")


def answer_as_a_proxy(route):
    route.fulfill(status=502, content_type="text/html", body="<h1>Bad Gateway</h1>")


@pytest.mark.usefixtures("moved_clip")
def test_the_player_says_that_a_file_has_moved(page):
    click_button(page, "Play clip.mp4")
    expect(page.locator("#player")).to_contain_text(MOVED)


@pytest.mark.usefixtures("moved_clip")
def test_a_card_says_that_its_file_has_moved(page):
    page.reload()
    expect(card_of(page, "clip.mp4")).to_contain_text(MOVED)
    expect(page.locator("#hits").get_by_text(MOVED)).to_have_count(1)


def test_the_player_says_that_the_key_has_lapsed_and_plays_after_signing_in(page, library):
    let_key_lapse(page, library)
    click_button(page, "Play clip.mp4")
    expect(page.locator("#login")).to_contain_text(LAPSED)
    sign_in(page, library)
    expect(page.locator("video")).to_have_js_property("videoWidth", 64)


def test_show_more_says_that_the_key_has_lapsed_and_goes_on_after_signing_in(page, library):
    page.context.clear_cookies()
    click_button(page, "Show more")
    expect(page.locator("#login")).to_contain_text(LAPSED)
    sign_in(page, library)
    expect(page.locator("#hits li")).to_have_count(library.file_count)


def test_a_reload_tells_a_lapsed_key_from_none(page, library):
    let_key_lapse(page, library)
    page.reload()
    expect(page.locator("#login")).to_contain_text(LAPSED)
    page.context.clear_cookies()
    page.reload()
    expect(page.locator("#login")).to_contain_text("This server needs its key")


@pytest.mark.parametrize("fail", [refuse_connection, answer_as_a_proxy])
def test_a_search_says_that_the_server_is_down_and_can_be_tried_again(page, fail):
    page.route("**/search?*", fail, times=1)
    page.fill("#words", "a dog")
    page.press("#words", "Enter")
    expect(page.locator("#status")).to_contain_text(DOWN)
    click_button(page, "Try again")
    expect(page.locator("#status")).to_have_text("The best 24 for “a dog”")
    expect(page.locator("#notice")).to_be_hidden()


def test_the_player_says_that_the_server_is_down(page):
    page.route("**/*", refuse_connection)
    click_button(page, "Play clip.mp4")
    expect(page.locator("#player")).to_contain_text(DOWN)


def test_pictures_say_that_the_server_is_down_and_load_once_it_is_back(page):
    page.route("**/thumbnail?*", refuse_connection)
    page.reload()
    expect(page.locator("#notice")).to_contain_text(DOWN)
    expect(page.locator("#hits li").first).to_contain_text("Not loaded")
    page.unroute("**/thumbnail?*")
    click_button(page, "Try again")
    expect(page.locator("#hits img").first).to_have_js_property("naturalWidth", 64)


def test_an_upload_that_is_no_image_is_named(page):
    upload = {"name": "notes.png", "mimeType": "image/png", "buffer": b"not a picture"}
    page.set_input_files("#example", upload)
    expect(page.locator("#status")).to_contain_text("The search failed")
    expect(page.locator("#status")).to_contain_text("notes.png")
