"""Every control of the search page is clicked in headless Chromium, and does its job."""

import pytest
from playwright.sync_api import expect

from support.browser import card_of, click_button

pytestmark = pytest.mark.slow

# Runs before the page's own script. It reports each control that ever appears, in a template too,
# and each that is clicked. A control is an element of an interactive kind, or one with a handler.
WATCHER = """
const KINDS = `a[href], button, input:not([hidden]), select, textarea, summary, [controls],
    [tabindex]:not([tabindex="-1"]), [contenteditable], [role=button], [role=link]`;
const EVENTS = ["click", "dblclick", "mousedown", "mouseup", "pointerdown", "pointerup"];
const listening = new WeakSet();
const listen = EventTarget.prototype.addEventListener;
EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (this && EVENTS.includes(type)) listening.add(this);
    return listen.call(this ?? window, type, ...rest);
};
const isControl = (element) =>
    element.matches(KINDS) || listening.has(element) || EVENTS.some((type) => element[`on${type}`]);
// The name is the element's place. All hits count as their template, and all filters as one,
// as do all scenes.
const nameOf = (element) => {
    if (element.id) return `#${element.id}`;
    if (element.matches(".scene")) return "scene";
    const parent = element.parentElement;
    if (!parent || parent.id === "hits") return element.localName;
    const place = parent.id === "filters" ? "" : `[${[...parent.children].indexOf(element)}]`;
    return `${nameOf(parent)} > ${element.localName}${place}`;
};
const reportAll = (root) => {
    for (const element of root.querySelectorAll("*")) {
        if (isControl(element)) report("seen", nameOf(element));
        if (element.content?.querySelectorAll) reportAll(element.content);
    }
};
const observer = new MutationObserver(() => reportAll(document));
observer.observe(document, { childList: true, subtree: true });
listen.call(window, "load", () => reportAll(document));
listen.call(window, "pointerdown", (event) => {
    const control = event.composedPath().find((node) => node instanceof Element && isControl(node));
    if (control) report("clicked", nameOf(control));
}, true);
"""


def watch_controls(page):
    """Return the sets of controls that are "seen" and "clicked", which the page then fills."""
    controls = {"seen": set(), "clicked": set()}
    page.expose_function("report", lambda what, name: controls[what].add(name))
    page.add_init_script(WATCHER)
    return controls


def type_into(page, selector, text):
    page.click(selector)
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.type(text)


def search_and_sign_in(page, key):
    type_into(page, "#words", "a dog")
    click_button(page, "Search")
    type_into(page, "#key", "wrong")
    click_button(page, "Sign in")
    expect(page.locator("#refused")).to_be_visible()
    type_into(page, "#key", key)
    click_button(page, "Sign in")
    expect(page.locator("#login")).to_be_hidden()
    expect(page.locator("#status")).to_have_text("The best 24 for “a dog”")
    expect(page.locator("#hits img").first).not_to_have_js_property("naturalWidth", 0)


def show_more_at_the_second_try(page, file_count):
    page.route("**/search?*", lambda route: route.abort(), times=1)
    click_button(page, "Show more")
    click_button(page, "Try again")
    expect(page.locator("#hits li")).to_have_count(file_count)
    expect(page.locator("#more")).to_be_hidden()


def play_and_close_a_video(page):
    page.route("**/clock", lambda route: route.abort(), times=1)
    click_button(page, "Play clip.mp4")
    click_button(page.locator("#player"), "Try again")
    video = page.locator("video")
    expect(video).to_have_js_property("videoWidth", 64)
    video.evaluate("(video) => { video.loop = true; return video.play(); }")
    video.click()
    expect(video).to_have_js_property("paused", True)
    click_button(page, "Close")
    expect(page.locator("#player")).to_be_hidden()
    expect(video).to_have_count(0)


def open_a_photo_and_click_beside_it(page):
    click_button(page, "Play 7.png")
    expect(page.locator("#stage img")).to_have_js_property("naturalWidth", 64)
    page.click("#stage img")
    expect(page.locator("#player")).to_be_visible()
    page.mouse.click(2, 2)
    expect(page.locator("#player")).to_be_hidden()


def play_a_scene_and_find_its_like(page, library):
    page.set_input_files("#example", library.red_image)
    card_of(page, "film.mp4").locator(".scene").last.click()
    click_button(page.locator("#player"), "Find similar")
    expect(page.locator("#status")).to_contain_text("for film.mp4")


def find_similar(page):
    click_button(card_of(page, "7.png"), "Find similar")
    expect(page.locator("#status")).to_have_text("The best 24 for 7.png")
    expect(page.locator("#hits .file").first).to_have_text("7.png")


def add_two_filters(page):
    for album, count in (("first", 3), ("clips", 4)):
        type_into(page, "#where", f"album={album}")
        click_button(page, "Search")
        expect(page.locator("#status")).to_have_text(f"The best {count} for 7.png")


def choose_an_image(page, file):
    with page.expect_file_chooser() as chooser:
        click_button(page, "By image")
    chooser.value.set_files(file)
    expect(page.locator("#status")).to_have_text(f"The best 4 for {file.name}")
    expect(page.locator("#hits .file").first).to_have_text(file.name)


def remove_a_filter(page):
    click_button(page, "Remove the filter album=first")
    expect(page.locator("#hits .file")).to_have_text(["clip.mp4"])
    expect(page.locator("#filters button")).to_have_text(["album=clips ×"])


def go_home(page):
    page.get_by_role("link", name="reelvec").click()
    expect(page.locator("#status")).to_contain_text("Type what you are looking for")
    expect(page.locator("#filters button")).to_have_count(0)


def open_the_api_page(page):
    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("heading", name="GET /search")).to_be_visible()


def test_every_control_is_clicked_and_does_its_job(blank_page, library):
    page = blank_page
    controls = watch_controls(page)
    page.goto(library.url)
    search_and_sign_in(page, library.key)
    show_more_at_the_second_try(page, library.file_count)
    play_and_close_a_video(page)
    open_a_photo_and_click_beside_it(page)
    find_similar(page)
    add_two_filters(page)
    choose_an_image(page, library.media / "1.png")
    remove_a_filter(page)
    go_home(page)
    play_a_scene_and_find_its_like(page, library)
    on_the_search_page = set(controls["seen"])
    open_the_api_page(page)
    assert on_the_search_page == controls["clicked"]


@pytest.mark.parametrize(
    "script",
    [
        "document.body.append(Object.assign(document.createElement('button'), {id: 'new'}))",
        """const box = Object.assign(document.createElement('div'), {id: 'new'});
        box.addEventListener('click', () => {});
        document.body.append(box)""",
    ],
    ids=["button", "handler"],
)
def test_a_control_that_is_added_is_noticed(blank_page, library, script):
    controls = watch_controls(blank_page)
    blank_page.goto(library.url)
    blank_page.evaluate(f"() => {{ {script} }}")
    blank_page.evaluate("report('seen', 'all reports have come')")
    assert "#new" in controls["seen"]
