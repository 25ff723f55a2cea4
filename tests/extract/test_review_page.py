"""The review page in headless Chromium, opened as a file, and the pictures that it shows."""

import json
from pathlib import Path

import pillow_heif
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from reelvec.extract import review_images
from reelvec.extract.corrections import import_review
from reelvec.extract.gold import read_gold
from reelvec.extract.images import decode
from reelvec.extract.review_files import write_review
from support.browser import click_button, open_page

pytestmark = pytest.mark.slow

SIZE = (600, 400)
BOX = (420, 60, 520, 90)  # it is blue, on white
MARKUP = "</script><b>x</b><!--"


def picture():
    image = Image.new("RGB", SIZE, "white")
    image.paste("blue", BOX)
    return image


def value(name, text, check="confirmed", image="a #1.png", box=BOX, **fields):
    evidence = {"image": image, "image_size": SIZE, "box": box, "check": check}
    evidence |= {"printed": f"{name} {text}", "variant": ""}
    return {"property_name": name, "property_value": text, "evidence": [evidence], **fields}


def row(item_id, *values, **fields):
    return {
        "item_id": item_id,
        "title": "",
        "cate1_name": "",
        "cate_name": "",
        "cpv_schema": [],
        "image_folder": ".",
        "image_paths": [entry["evidence"][0]["image"] for entry in values],
        "prediction_cpv_results": [entry for entry in values if "reason" not in entry],
        "held": [entry for entry in values if "reason" in entry],
        "outcome": "done",
        "problems": [],
        "skipped_images": {},
        **fields,
    }


def write_page(folder, *rows):
    if not (folder / "a #1.png").exists():
        picture().save(folder / "a #1.png")
    return Path(write_review(folder / "out.jsonl", lambda: rows)["page"]).as_uri()


@pytest.fixture(scope="module")
def browser():
    with open_page() as page:
        yield page.context.browser


@pytest.fixture
def new_page(browser):
    """A function that opens a page as a new user would. It must raise no error."""
    errors = []

    def open_url(url, **options):
        page = browser.new_context(**options).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    yield open_url
    assert errors == []


@pytest.fixture
def mixed(tmp_path):
    """The URL of a page with two products, which have a value of each grade between them."""
    first = row(
        "A",
        value("Power", "1W"),
        value("Power", "2W", "unverified", box=None),
        value("Maker", MARKUP, "relabelled"),
        not_shown=["Colour"],
        not_read=["Speed"],
    )
    second = row(
        "泵",
        value("Weight", "5kg", "elsewhere"),
        value("Size", "3mm", conflict=True),
        value("Port", "1/2", "not_found", reason="OCR does not find this"),
        outcome="partial",
        problems=[{"cause": MARKUP}],
    )
    return write_page(tmp_path, first, second)


def test_doubts_come_first_across_products_and_can_be_filtered(new_page, mixed):
    page = new_page(mixed)
    values = page.locator(".value")
    expect(values).to_have_text(["1/2", "3mm", "2W", "5kg", MARKUP, "1W", "—", "—"])
    expect(page.locator("#problems")).to_contain_text(f"泵 (partial): {MARKUP}")
    click_button(page, "unverified 1")
    expect(values).to_have_text(["2W"])
    click_button(page, "all 8")
    page.fill("#search", "a POWER")
    expect(values).to_have_text(["2W", "1W"])
    page.keyboard.press("Enter")
    page.keyboard.press("r")
    page.check("#unmarked")
    expect(values).to_have_text(["1W"])
    expect(page.locator("#states [aria-pressed=true]")).to_have_text("all 1")


def save_marks(page, path):
    with page.expect_download() as download:
        click_button(page, "Save marks")
    assert download.value.suggested_filename == "out.marks.jsonl"
    download.value.save_as(path)
    return path


def test_marks_by_key_outlast_a_reload_and_become_gold(new_page, mixed, tmp_path):
    page = new_page(mixed)
    page.keyboard.type("rwjc0.5kg\n")
    page.keyboard.type("rku")  # a mark that is taken back
    page.keyboard.type("jrc9rpm\nr")
    page.reload()
    expect(page.locator("#progress")).to_have_text("6 of 8 marked")
    expect(page.locator("[aria-current] .value")).to_have_text("2W")

    marks = save_marks(page, tmp_path / "marks.jsonl")
    import_review(marks, tmp_path / "gold.jsonl")
    gold = read_gold(tmp_path / "gold.jsonl")
    assert gold["泵"].values == {"Port": ["1/2"], "Size": [], "Weight": ["0.5kg"]}
    assert gold["泵"].rejected == {"Size": ["3mm"], "Weight": ["5kg"]}
    assert gold["A"].values == {"Power": ["1W"], "Speed": ["9rpm"], "Colour": []}
    assert not gold["A"].judges("Power", "2W")
    import_review(marks, tmp_path / "gold.jsonl", accept_unmarked=True)
    assert read_gold(tmp_path / "gold.jsonl")["A"].values["Power"] == ["1W", "2W"]

    elsewhere = new_page(mixed)
    elsewhere.set_input_files("#marks-file", tmp_path / "gold.jsonl")
    expect(elsewhere.locator("#notice")).to_contain_text("is not a file of marks")
    elsewhere.set_input_files("#marks-file", marks)
    expect(elsewhere.locator("#progress")).to_have_text("6 of 8 marked")


def test_a_phone_marks_by_touch_and_needs_no_sideways_scrolling(new_page, mixed, tmp_path):
    page = new_page(mixed, viewport={"width": 340, "height": 640}, has_touch=True, is_mobile=True)
    page.locator(".wrong").nth(1).tap()
    page.locator(".correct").nth(3).tap()
    page.keyboard.type("6kg")
    page.get_by_role("button", name="Keep").tap()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    saved = map(json.loads, save_marks(page, tmp_path / "marks.jsonl").read_bytes().splitlines())
    marks = {line["value"]: line.get("verdict") or line.get("correction") for line in saved}
    assert {text: mark for text, mark in marks.items() if mark} == {"3mm": "wrong", "5kg": "6kg"}


def test_a_long_list_is_shown_a_page_at_a_time(new_page, tmp_path):
    rows = [row(f"P{number}", value("Power", f"{number}W")) for number in range(120)]
    page = new_page(write_page(tmp_path, *rows))
    expect(page.locator("#lines li")).to_have_count(50)
    click_button(page, "Next")
    page.keyboard.press("k")
    expect(page.locator("#range")).to_have_text("1–50 of 120")
    page.keyboard.press("r")
    expect(page.locator("[aria-current] .value")).to_have_text("50W")


def is_blue_in_the_middle(locator, screenshot):
    locator.screenshot(path=screenshot)
    with Image.open(screenshot) as image:
        red, _, blue = image.convert("RGB").getpixel((image.width // 2, image.height // 2))
    return red < 60 and blue > 200


def test_every_kind_of_image_is_shown_upright_with_its_box(new_page, tmp_path):
    turn = Image.Exif()
    turn[ExifTags.Base.Orientation] = 6
    lying = picture().transpose(Image.Transpose.ROTATE_90)
    for name in ("turned.jpg", "turned.webp", "turned.tif"):
        lying.save(tmp_path / name, exif=turn)
    pillow_heif.from_pillow(picture()).save(tmp_path / "photo.heic")
    picture().save(tmp_path / "2.png")
    names = ["turned.jpg", "turned.webp", "turned.tif", "photo.heic", "b.pdf#page=2"]
    product = row("A", *(value("Power", name, image=name) for name in names))
    product |= {"image_paths": [*names[:-1], "b.pdf"], "pdf_pages": {names[-1]: "2.png"}}
    page = new_page(write_page(tmp_path, product), viewport={"width": 360, "height": 640})
    for number, name in enumerate(names):
        crop = page.locator(".evidence img").nth(number)
        crop.click()
        expect(crop).not_to_have_js_property("naturalWidth", 0)
        expect(page.locator("#frame img")).to_have_js_property("naturalWidth", SIZE[0])
        assert is_blue_in_the_middle(page.locator("#box"), tmp_path / "shot.png"), name
        page.keyboard.press("Escape")


def pictures_in(folder):
    return sorted(folder.glob("out.jsonl.cache/review-images/*/*"))


def test_a_crop_holds_its_value_and_its_label(tmp_path):
    labelled = value("Power", "1W")
    labelled["evidence"][0]["label_box"] = (100, 60, 200, 90)
    write_page(tmp_path, row("A", labelled))
    [crop] = pictures_in(tmp_path)  # a plain PNG needs no copy
    with Image.open(crop) as image:
        assert image.size == (570, 120)
        assert image.getpixel((445, 60)) == pytest.approx((0, 0, 255), abs=20)


def test_an_image_is_decoded_once_and_again_only_for_what_is_new(tmp_path, monkeypatch):
    decoded = []
    monkeypatch.setattr(review_images, "decode", lambda *file: decoded.append(1) or decode(*file))
    rows = [row("A", value("Power", "1W")), row("B", value("Power", "1W", box=(0, 0, 9, 9)))]
    for _ in range(2):
        write_page(tmp_path, *rows)
        assert len(decoded) == 1
    before = pictures_in(tmp_path)

    Image.new("RGB", (30, 20)).save(tmp_path / "a #1.png")
    write_page(tmp_path, rows[0])
    [after] = pictures_in(tmp_path)
    assert len(decoded) == 2
    assert after not in before


def test_a_value_whose_image_is_gone_is_still_listed(new_page, tmp_path):
    page = new_page(write_page(tmp_path, row("A", value("Power", "1W", image="gone.png"))))
    expect(page.locator(".value")).to_have_text("1W")
    expect(page.locator(".evidence")).to_have_text("No image can be shown")
