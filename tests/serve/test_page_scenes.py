"""The search page shows, plays and searches by scenes, on a phone and by keyboard too."""

from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from support.browser import card_of, click_button

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 640}
RED_PARTS = ["0:00–0:32", "1:36–2:08"]  # of the film
HAVE_ENOUGH_DATA = 4  # a video's `readyState`
PAUSE_AT_ONCE_SCRIPT = 'addEventListener("play", (event) => event.target.pause(), true)'
SHOWS_GREEN_SCRIPT = """() => {
    const video = document.querySelector("video");
    if (!video || video.readyState < video.HAVE_CURRENT_DATA) return false;
    const canvas = document.createElement("canvas").getContext("2d");
    canvas.drawImage(video, 0, 0);
    const [, green, blue] = canvas.getImageData(5, 5, 1, 1).data;
    return green > blue;
}"""


@pytest.fixture
def page(library_page, library):
    """The page after a search for a red image."""
    library_page.goto(library.url)
    library_page.set_input_files("#example", library.red_image)
    expect(library_page.locator("#status")).to_have_text("The best 24 for red.png")
    return library_page


@pytest.fixture
def film(page):
    return card_of(page, "film.mp4")


def playing_seconds(page):
    """Return the player's time, once it has loaded the video."""
    video = page.locator("video")
    expect(video).to_have_js_property("readyState", HAVE_ENOUGH_DATA)
    return video.evaluate("(video) => video.currentTime")


def tab_to(page, control):
    for _ in range(30):
        page.keyboard.press("Tab")
        if control.evaluate("(control) => control === document.activeElement"):
            return
    pytest.fail("Tab does not reach the control")


def test_a_videos_card_shows_its_time_range(film):
    assert film.locator(".time").text_content() in RED_PARTS


def test_a_photos_card_has_no_time_and_no_strip(page):
    photo = page.locator("#hits li", has_text=".png").first
    expect(photo.locator(".time")).to_be_hidden()
    expect(photo.locator(".strip")).to_be_hidden()


def test_the_strip_has_the_matching_scenes_alone_in_their_order(film):
    expect(film.locator(".scene")).to_have_text(["0:00", "1:36"])
    expect(film.locator(".scene img").last).to_have_js_property("naturalWidth", 64)


def test_a_scene_on_the_strip_plays_and_takes_the_cards_place(page, film):
    for time_range, start_seconds in zip(RED_PARTS, (0, 96), strict=True):
        click_button(film, f"Play {time_range} of film.mp4")
        assert start_seconds <= playing_seconds(page) < start_seconds + 32
        click_button(page, "Close")
        expect(page.locator("#player")).to_be_hidden()
        expect(film.locator(".time")).to_have_text(time_range)


@pytest.mark.parametrize("time_range", RED_PARTS)
def test_find_similar_uses_the_scene_that_was_clicked(page, film, time_range):
    click_button(film, f"Play {time_range} of film.mp4")
    click_button(page, "Close")
    with page.expect_request("**/search?like=*") as search:
        click_button(film, "Find similar")
    expect(page.locator("#status")).to_have_text(f"The best 24 for film.mp4 {time_range}")
    seconds = float(parse_qs(search.value.url)["seconds"][0])
    assert (seconds >= 96) == (time_range == "1:36–2:08")


def test_a_search_by_a_scene_finds_that_scene_and_not_the_rest_of_its_film(library_page, library):
    film_id = library.id_of("film.mp4")
    library_page.goto(f"{library.url}/?like={film_id}&seconds=70")
    expect(card_of(library_page, "film.mp4").locator(".time")).to_have_text("1:04–1:36")


@pytest.mark.parametrize("name", ["late.mkv", "late-picture.mp4", "late.mp4"])
def test_a_video_whose_timestamps_start_late_plays_the_right_moment(library_page, library, name):
    page = library_page
    page.add_init_script(PAUSE_AT_ONCE_SCRIPT)  # or it would reach the green part from anywhere
    page.goto(f"{library.url}/?like={library.id_of(name)}&seconds=10")
    click_button(page, f"Play {name}")
    page.wait_for_function(SHOWS_GREEN_SCRIPT)
    if name != "late.mp4":  # whose duration Chromium may get wrong
        expect(page.locator("#playing")).not_to_contain_text("preview")


def test_a_scene_whose_best_moment_is_its_last_is_played_from_earlier(library_page, library):
    def move_best_moments_to_the_end(route):
        hits = [hit | {"seconds": hit["end_seconds"] - 0.1} for hit in route.fetch().json()]
        route.fulfill(json=hits)

    library_page.add_init_script(PAUSE_AT_ONCE_SCRIPT)
    library_page.route("**/search?*", move_best_moments_to_the_end)
    library_page.goto(f"{library.url}/?like={library.id_of('film.mp4')}&seconds=70")
    click_button(library_page, "Play film.mp4")
    assert playing_seconds(library_page) == pytest.approx(96 - 4, abs=0.5)


def test_all_fits_a_phones_width(page, film):
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    for control in page.locator("header :is(a, button, input):visible").all():
        expect(control).to_be_in_viewport(ratio=1)

    film.locator(".scene").last.click()
    for part in page.locator("#player :is(video, button):visible").all():
        expect(part).to_be_in_viewport(ratio=1)


def test_the_header_leaves_a_phones_screen_to_the_hits(page):
    page.set_viewport_size(PHONE)
    page.locator("#hits li").nth(5).scroll_into_view_if_needed()
    expect(page.locator("header")).not_to_be_in_viewport()


def test_a_scene_is_played_and_left_by_keyboard(page, film):
    scene = film.locator(".scene").last
    tab_to(page, scene)
    page.keyboard.press("Enter")
    assert playing_seconds(page) >= 96
    page.keyboard.press("Space")
    expect(page.locator("video")).to_have_js_property("paused", True)
    page.keyboard.press("Escape")
    expect(scene).to_be_focused()


def test_the_keyboards_focus_follows_find_similar_and_back(page, film):
    tab_to(page, film.locator(".similar"))
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("for film.mp4")
    page.keyboard.press("Tab")
    expect(page.locator(".picture").first).to_be_focused()
    page.go_back()
    expect(page.locator("#status")).to_contain_text("for red.png")
    expect(film.locator(".picture")).to_be_focused()


def test_show_more_takes_the_keyboard_to_the_first_new_hit(page):
    page.press("#more", "Enter")
    expect(page.locator(".picture").nth(24)).to_be_focused()


def test_a_slash_starts_the_next_search(page):
    page.press("#more", "/")
    page.keyboard.type("a/b\n")
    expect(page.locator("#status")).to_have_text("The best 24 for “a/b”")
