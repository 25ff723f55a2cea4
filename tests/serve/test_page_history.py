"""Back, a reload, a link and Show more keep the search page's hits and its place."""

import shutil
from urllib.parse import parse_qs

import pytest
from playwright.sync_api import expect

from support.browser import card_of, click_button

pytestmark = pytest.mark.slow

FAR_HIT = 28  # on the second page, and at the start of a row


@pytest.fixture
def page(library_page, library):
    """The page after a search by words."""
    library_page.goto(f"{library.url}/?q=a+dog")
    expect(library_page.locator("#hits li")).to_have_count(24)
    return library_page


@pytest.fixture
def scrolled_page(page, library):
    """That page with all hits shown, scrolled until `FAR_HIT` is the first in view."""
    page.set_viewport_size({"width": 1200, "height": 500})
    click_button(page, "Show more")
    expect(page.locator("#hits li")).to_have_count(library.file_count)
    far_card(page).evaluate("(card) => scrollBy(0, card.getBoundingClientRect().top - 37)")
    far_id = library.id_of(names(page)[FAR_HIT])
    page.wait_for_url(lambda url: parse_qs(url).get("at") == [str(far_id)])
    return page


def names(page):
    return page.locator("#hits .file").all_text_contents()


def far_card(page):
    return page.locator("#hits li").nth(FAR_HIT)


def go_away_and_back(page):
    click_button(far_card(page), "Find similar")
    expect(page.locator("#hits li")).to_have_count(24)
    page.go_back()


def reload(page):
    page.reload()


def search_by_image(page, library):
    page.goto(library.url)
    page.set_input_files("#example", library.red_image)
    expect(page.locator("#status")).to_have_text("The best 24 for red.png")


def play_first_hit(page):
    page.locator(".picture").first.click()
    expect(page.locator("#player")).to_be_visible()


@pytest.mark.parametrize("come_back", [go_away_and_back, reload])
def test_the_hits_and_the_place_come_back(scrolled_page, come_back):
    page = scrolled_page
    shown = names(page)
    come_back(page)
    expect(page.locator("#hits .file")).to_have_text(shown)
    assert far_card(page).bounding_box()["y"] == pytest.approx(37, abs=1)


def test_a_link_shows_the_same_hits_and_place_on_another_screen(scrolled_page):
    with scrolled_page.context.new_page() as phone:
        phone.set_viewport_size({"width": 360, "height": 640})
        phone.goto(scrolled_page.url)
        expect(phone.locator("#hits .file")).to_have_text(names(scrolled_page))
        assert 0 <= far_card(phone).bounding_box()["y"] < 20


def test_a_link_opens_the_player_on_its_scene_and_closing_it_keeps_the_page(library_page, library):
    page = library_page
    page.goto(f"{library.url}/?like={library.id_of('film.mp4')}&seconds=10")
    click_button(page, "Play 1:36–2:08 of film.mp4")
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(other.locator("#playing-range")).to_have_text("1:36–2:08")
        click_button(other, "Close")
        expect(other.locator("#player")).to_be_hidden()
        expect(other.locator("#hits li")).to_have_count(24)


def test_the_scene_that_was_chosen_on_a_strip_survives_a_reload(library_page, library):
    page = library_page
    search_by_image(page, library)
    film = card_of(page, "film.mp4")
    film.locator(".scene[aria-current=false]").click()
    click_button(page, "Close")
    expect(page.locator("#player")).to_be_hidden()
    chosen = film.locator(".time").text_content()
    page.reload()
    expect(film.locator(".time")).to_have_text(chosen)


@pytest.mark.parametrize("away", [".similar", "a[href='/docs']"], ids=["a search", "a page"])
def test_an_image_search_survives_back(library_page, library, away):
    page = library_page
    search_by_image(page, library)
    shown = names(page)
    page.locator(away).last.click()
    expect(page.get_by_text("for red.png")).to_have_count(0)
    page.go_back()
    expect(page.locator("#status")).to_have_text("The best 24 for red.png")
    assert names(page) == shown


def test_an_image_search_says_that_it_cannot_be_shared_and_so_does_its_link(page, library):
    expect(page.get_by_text("cannot be shared")).to_be_hidden()
    search_by_image(page, library)
    expect(page.get_by_text("cannot be shared")).to_be_visible()
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(other.locator("#status")).to_contain_text("red.png cannot be shared")


def test_back_closes_the_player_and_keeps_the_hits(page):
    shown = names(page)
    play_first_hit(page)
    page.route("**/search?*", lambda route: route.abort())
    page.go_back()
    expect(page.locator("#player")).to_be_hidden()
    expect(page.locator("#stage > *")).to_have_count(0)
    assert names(page) == shown


def test_a_player_that_was_closed_is_not_what_back_leads_to(page):
    play_first_hit(page)
    page.keyboard.press("Escape")
    expect(page.locator("#player")).to_be_hidden()
    page.go_back()
    assert page.url == "about:blank"


def test_show_more_repeats_no_hit_though_a_better_file_has_been_indexed(page, library):
    best = library.media / names(page)[0]
    copy = best.with_stem("copy")
    shutil.copy(best, copy)
    try:
        library.engine.index(library.media)
        click_button(page, "Show more")
        expect(page.locator("#more")).to_be_hidden()
    finally:
        copy.unlink()
        library.engine.index(library.media)
    assert sorted(names(page)) == sorted(file.name for file in library.media.iterdir())
