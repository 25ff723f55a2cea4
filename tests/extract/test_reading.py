"""Strategies, cut-off answers, images, and the annotation pipeline."""

import io
import json
import re
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reelvec.extract import Model
from reelvec.extract.answers import salvage, whole_entries
from reelvec.extract.images import cut_rows, tile_height
from reelvec.extract.review.doubts import image_link
from reelvec_bench.fixtures.servers import MockResponse
from support.products import (
    gives_its_number,
    number_of,
    run,
    says,
    values_of,
    write_image,
    write_pdf,
    write_products,
)


@pytest.mark.parametrize(
    "text",
    [
        '{"attributes": [{"name": "A", "value": "1.10"}, {"name": "A", "value": "2"}]}',
        '<think>{"A": "9"}</think>```json\n{"A": "1.10,2", "B": null, "C": "N/A"}\n```',
        'Not {"attributes": []} but {"data": {"A": "1.10"}}\n{"name": "A", "value": 2}',
        'Here [it] is: {"A": [1.10, 2]}. Done {really}.',
        '{"cpv_results": [{"property_name": "A", "property_value": "1.10, 2"}]}',
        '[{"name": "A", "value": 1.10}, {"name": "B"}, {"A": {"value": 2}}]',
    ],
)
def test_answers_in_the_shapes_that_models_use(text):
    assert [entry[:2] for entry in whole_entries(text)] == [("A", "1.10"), ("A", "2")]


@pytest.mark.parametrize("flat", [False, True])
def test_a_cut_at_any_place_invents_no_value(flat):
    pairs = {"A": 125, "B": "-1.50mm", "C": "304L"}
    listed = [{"name": name, "value": value, "variant": "X1"} for name, value in pairs.items()]
    text = json.dumps(pairs if flat else {"attributes": listed})
    whole = whole_entries(text)
    for end in range(len(text)):
        saved = salvage(text[:end])
        assert whole_entries(text[:end]) is None
        assert saved == whole[: len(saved)]
    assert salvage(text[:-1]) == whole


def test_a_dense_table_is_read_to_its_end(tmp_path, server):
    table = [
        (name, f"{n}{unit}") for name, unit in [("Power", "W"), ("Speed", "rpm")] for n in range(9)
    ]

    def four_at_most(request):
        closing = request.parts[-1]["text"]
        only = re.search(r"only these properties: (\[.*?\])", closing)
        left = [p for p in table if (not only or p[0] in only[1]) and json.dumps(p) not in closing]
        text = json.dumps({"attributes": [{"name": n, "value": v} for n, v in left[:5]]})
        return MockResponse(text[:-5], cut_off=True) if len(left) > 4 else MockResponse(text)

    server.answer = four_at_most
    folder = write_products(tmp_path / "products", 1, images=1)
    row = run(folder, server)[1]["P0"]
    assert (row["outcome"], values_of(row)) == ("done", table)
    assert len({json.dumps(request.parts[:2]) for request in server.requests}) == 1
    row = run(folder, server, follow_ups=0)[1]["P0"]
    assert (row["outcome"], values_of(row)) == ("partial", table[:4])
    assert row["not_read"] == ["Speed", "Voltage", "Weight"]


@pytest.mark.parametrize(
    ("response", "tries"),
    [
        (MockResponse("<think>Hmm", cut_off=True), 1),
        (MockResponse('Draft: {"Power": "220V"} Wait, that is the charger', cut_off=True), 1),
        (MockResponse('Perhaps {"Power": "220V", "Speed": "1', cut_off=True), 1),
        (MockResponse('{"error": "blind"}'), 2),
    ],
)
def test_an_answer_with_nothing_to_go_on_fails_and_can_be_retried(
    products, server, response, tries
):
    server.answer = lambda _: response
    assert (run(products, server)[0].outcomes["failed"], len(server.requests)) == (3, 6 * tries)
    server.answer = gives_its_number
    assert run(products, server, retry_failed=True)[0].outcomes["done"] == 3


def test_a_failing_rerun_keeps_earlier_rows(products, server):
    before = run(products, server)[1]
    server.answer = lambda _: MockResponse(status=401)
    report, after = run(products, server, max_tokens=99)
    assert (report.outcomes["failed"], after) == (3, before)


def test_a_model_that_loops_is_not_asked_on(products, server):
    loop = '{"attributes": [' + '{"name": "Power", "value": "5W"},' * 20
    server.answer = lambda _: MockResponse(loop, cut_off=True)
    assert run(products, server)[0].outcomes["partial"] == 3
    assert len(server.requests) == 6


def test_joint_sends_a_product_at_once_and_halves_what_is_refused(tmp_path, server):
    folder = write_products(tmp_path / "products", 1, images=4)
    assert len(values_of(run(folder, server, strategy="joint")[1]["P0"])) == 4
    assert [list(map(number_of, r.images)) for r in server.requests] == [[0, 1, 2, 3]]

    def refuses_one(request):
        is_bad = 3 in map(number_of, request.images)
        return MockResponse("bad image", 400) if is_bad else gives_its_number(request)

    server.answer = refuses_one
    row = run(folder, server, tmp_path / "b.jsonl", strategy="joint")[1]["P0"]
    assert (row["outcome"], len(values_of(row))) == ("partial", 3)
    assert row["problems"][0]["cause"].startswith("P0/3.png: ")


def test_single_makes_a_row_of_each_image(products, server):
    row = run(products, server, strategy="single")[1]["P1#1"]
    assert values_of(row) == [("Power", "3W")]
    assert (row["record_id"], row["original_item_id"], row["image_path"]) == (
        "P1#1",
        "P1",
        "P1/3.png",
    )


def test_repeated_blank_and_broken_images(products, server):
    Image.open(products / "P0/0.png").save(products / "P0/again.bmp")
    shutil.copy(products / "P0/0.png", products / "P2/banner.png")
    Image.new("RGB", (80, 80), "white").save(products / "P0/white.png")
    (products / "P1/cut.png").write_bytes((products / "P1/2.png").read_bytes()[:500])
    (products / "P3").mkdir()
    report, rows = run(products, server)
    assert len(server.requests) == 6
    assert rows["P0"]["skipped_images"] == {
        "P0/again.bmp": "it repeats P0/0.png",
        "P0/white.png": "it is blank",
    }
    assert ("Power", "0W") in values_of(rows["P2"])
    assert [row["outcome"] for row in rows.values()] == ["done", "partial", "done", "failed"]
    assert [failure.reason.split(":")[0] for failure in report.failed] == [
        "P1/cut.png",
        "it has no images",
    ]


def test_images_arrive_upright_tiled_and_without_metadata(tmp_path, server):
    folder = write_products(tmp_path / "products", 0)
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "a camera's maker"})
    Image.open(write_image(folder / "A/a.png", 1, (90, 60))).save(folder / "A/a.png", exif=exif)
    write_image(folder / "B/tall.png", 2, (100, 3000))
    write_image(folder / "C/wide.png", 3, (4000, 20))
    server.answer = lambda _: says()
    run(folder, server)
    sent = [request.images[0] for request in server.requests]
    sizes = sorted(Image.open(io.BytesIO(data)).size for data in sent)
    assert (sizes[0], sizes[-1]) == ((60, 90), (2000, 32))
    assert sum(height for _, height in sizes[1:-1]) > 3000 + 200 * (len(sizes) - 3)
    assert b"maker" not in b"".join(sent)


@given(st.integers(1, 1500), st.integers(1, 12000), st.integers(0, 99))
def test_tiles_cover_an_image_and_overlap(width, height, seed):
    tiles = cut_rows(width, np.random.default_rng(seed).integers(3, size=height))
    size = tile_height(width)
    assert (tiles[0][0], tiles[-1][1]) == (0, height)
    assert all(0 < bottom - top <= 1.4 * size for top, bottom in tiles)
    for upper, lower in zip(tiles, tiles[1:], strict=False):  # noqa: RUF007
        assert upper[0] < lower[0] <= upper[1] - size // 5


def test_the_annotation_pipeline(tmp_path, server):
    def answer(request):
        number, model = number_of(request.images[0]), request.body["model"]
        if '"product"' in request.text:
            return MockResponse('{"product": "a pump"}')
        if '"useful"' in request.text:
            return MockResponse(json.dumps({"useful": number != 2}))
        assert 'Product: "a pump"' in request.text
        if model == "auditor":
            right = re.findall(r'(\d)\. \["(?:Power|Speed)', request.text)
            return MockResponse(json.dumps({"right": list(map(int, right))}))
        if model == "a":
            return says(Power="1.5kW", Voltage="9V", Colour="red")
        return says(power="1500 W", Speed=f"{number}rpm")

    server.answer = answer
    folder = write_products(tmp_path / "products", 1, images=3)
    models = [Model(name, server.url) for name in ("a", "b", "auditor")]
    options = {"models": models[:2], "auditor": models[2], "identify": True, "filter_images": True}
    row = run(folder, server, **options)[1]["P0"]
    power, *speeds = row["prediction_cpv_results"]
    assert (row["outcome"], row["main_entity"]) == ("done", "a pump")
    assert list(row["skipped_images"]) == ["P0/2.png"]
    assert values_of(row) == [("Power", "1.5kW"), ("Speed", "0rpm"), ("Speed", "1rpm")]
    assert ({e["reader"] for e in power["evidence"]}, "conflict" in power) == ({"a", "b"}, False)
    assert all(speed["conflict"] for speed in speeds)
    assert [(value["property_name"], value["reason"]) for value in row["held"]] == [
        ("Voltage", "the auditor rejects it"),
        ("Colour", "the property is not in the schema"),
    ]
    (known := tmp_path / "known.csv").write_text("sku,Speed,Weight\nP0,1 r/min,3kg\n")
    row = run(folder, server, known=known, **options)[1]["P0"]
    states = [(v["property_value"], v["catalogue"]) for v in row["prediction_cpv_results"]]
    assert states == [("1.5kW", "new"), ("1 r/min", "confirmed"), ("3kg", "unseen")]
    assert row["held"][0]["catalogue"] == "contradicted"


def test_the_simple_prompt_allows_other_names(products, server):
    server.answer = lambda _: says(Colour="red")
    assert values_of(run(products, server, prompt="simple")[1]["P0"]) == [("Colour", "red")]
    assert "enum" not in json.dumps(server.requests[0].body["response_format"])


def test_a_products_own_row_of_a_size_table_and_the_schemas_limits(tmp_path, server):
    listed = [("Power", "1kW", "X-1"), ("Power", "2kW", "X-2"), ("Colour", "mauve", "")]
    listed += [("Weight", "3m", ""), ("Speed", "high", "")]
    answer = [dict(zip(("name", "value", "variant"), entry, strict=True)) for entry in listed]
    server.answer = lambda _: MockResponse(json.dumps({"attributes": answer}))
    for name in ("x2", "family"):
        write_image(tmp_path / "products" / name / "a.png", 1)
    schema = "property,type,unit,values\nPower\nColour,,,red|blue\nWeight,,kg\nSpeed,number"
    (tmp_path / "products/schema.csv").write_text(schema)
    rows = run(tmp_path / "products", server)[1]
    assert values_of(rows["x2"]) == [("Power", "2kW")]
    assert values_of(rows["family"]) == [("Power", "1kW"), ("Power", "2kW")]
    assert "conflict" not in rows["family"]["prediction_cpv_results"][0]
    assert len(rows["family"]["held"]) == 3


def test_each_page_of_a_tiff_is_read(tmp_path, server):
    folder = write_products(tmp_path / "products", 0)
    (folder / "A").mkdir(parents=True)
    red, green, blue = (Image.new("RGB", (64, 64), name) for name in ("red", "lime", "blue"))
    red.save(folder / "A/scan.tif", save_all=True, append_images=[green])
    blue.save(folder / "A/single.tif")

    def names_its_colour(request):
        colour = Image.open(io.BytesIO(request.images[0])).getpixel((9, 9))
        return says(Power=f"{np.argmax(colour)}W")

    server.answer = names_its_colour
    _, rows = run(folder, server)
    assert values_of(rows["A"]) == [("Power", "0W"), ("Power", "1W"), ("Power", "2W")]


def test_pdfs_are_read_and_other_files_are_listed(tmp_path, server):
    def names_its_colour(request):
        colour = Image.open(io.BytesIO(request.images[0])).getpixel((700, 700))
        return says(Power=f"{np.argmax(colour)}W")

    server.answer = names_its_colour
    folder = write_products(tmp_path / "products", 0)
    pages = [Image.new("RGB", (595, 842), colour) for colour in ("red", "white", "blue")]
    write_pdf(folder / "A/sheet.PDF", pages)
    for name in ("cut.pdf", "notes.docx", "Thumbs.db"):
        (folder / "A" / name).write_bytes(b"%PDF-1.4")
    report, rows = run(folder, server)
    row = rows["A"]
    assert values_of(row) == [("Power", "0W"), ("Power", "2W")]
    page = row["prediction_cpv_results"][1]["evidence"][0]["image"]
    assert page == "A/sheet.PDF#page=3"
    assert Image.open(tmp_path / unquote(image_link(row, page))).getpixel((9, 9))[2] > 250
    assert (list(row["skipped_images"]), report.other_files) == (
        ["A/notes.docx", "A/sheet.PDF#page=2"],
        1,
    )
    assert [f.reason[:34] for f in report.failed] == ["A/cut.pdf: cannot be read as a PDF"]
