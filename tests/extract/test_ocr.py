"""Reading real files: the text of PDFs, and OCR on drawn images."""

import json

import pytest
from PIL import Image, ImageDraw, ImageFont

from reelvec import ReelvecError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract.ocr import engine
from reelvec_bench.benchmarks.extract import check_planted
from reelvec_bench.fixtures.artist import font_files
from reelvec_bench.fixtures.catalogue import write_catalogue
from support.commands import cli
from support.products import rows_of, run, says, text_of, values_of, write_pdf, write_text_pdf
from support.programs import needs_program

DATA_SHEET = [
    (20, 150, "Supply voltage"), (150, 150, "3.3 V"),
    (20, 130, "Standby current"), (150, 130, "5"), (157, 130, "m", "S"), (163, 130, "A"),
    (20, 110, "Mass"), (150, 110, "12 g"),
]  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/schema.txt").write_text("Supply voltage\nStandby current\nWeight\nLength")
    return tmp_path / "in"


@pytest.fixture
def ocr_calls(monkeypatch):
    """The pages that OCR is run on. It finds a drawing's dimension on each."""
    calls = []

    def recognize(page, image):
        calls.append(page.name)
        return text_of("Drawing\n48.5\nScale 1:1").lines

    monkeypatch.setattr(engine, "recognize_page", recognize)
    return calls


@pytest.mark.parametrize("rotate", [0, 90, 270])
def test_a_pdf_with_text_is_read_without_ocr(folder, ocr_calls, rotate):
    write_text_pdf(folder / "A/sheet.pdf", DATA_SHEET, rotate)
    row = run(folder, models=[]).rows["A"]
    assert values_of(row) == [
        ("Supply voltage", "3.3 V"),
        ("Standby current", "5μA"),
        ("Weight", "12 g"),
    ]
    assert ocr_calls == []
    assert (row["not_shown"], row["not_read"]) == ([], ["Length"])

    [evidence] = row["prediction_cpv_results"][0]["evidence"]
    with Image.open(folder.parent / row["pdf_pages"][evidence["image"]]) as page:
        darkest, _ = page.convert("L").crop(evidence["box"]).getextrema()
    assert darkest < 50


@pytest.mark.parametrize(
    ("drawing", "needs_ocr"),
    [
        ("BT /H 10 Tf 150 110 Td (25) Tj /H 6 Tf 4 Ts (2) Tj /H 10 Tf 0 Ts ( g) Tj ET", False),
        ("1 g BT /H 10 Tf 150 110 Td (12 g) Tj ET", False),
        (
            "BT /H 10 Tf 150 110 Td (12 g) Tj ET 1 g 140 100 60 25 re f "
            "0 g BT 150 110 Td (34 g) Tj ET",
            True,
        ),
    ],
    ids=["footnote", "white", "patched"],
)
def test_a_pdf_gives_no_number_that_its_page_does_not_show(folder, ocr_calls, drawing, needs_ocr):
    texts = [*DATA_SHEET[:2], (20, 110, "Mass")]
    write_text_pdf(folder / "A/sheet.pdf", texts, drawing=drawing)
    values = dict(values_of(run(folder, models=[]).rows["A"]))
    assert values == ({} if needs_ocr else {"Supply voltage": "3.3 V"})
    assert bool(ocr_calls) == needs_ocr


def test_a_pdf_with_no_text_is_read_by_ocr(folder, ocr_calls):
    write_pdf(folder / "A/scan.pdf", [Image.new("RGB", (300, 200), "grey")])
    run(folder, models=[])
    assert ocr_calls == ["A/scan.pdf#page=1"]


def test_ocr_looks_at_a_pdf_before_a_number_is_held(folder, server, ocr_calls):
    write_text_pdf(folder / "A/sheet.pdf", DATA_SHEET)
    server.answer = lambda _: says(Weight="12g")
    row = run(folder, server, check="strict").rows["A"]
    assert ocr_calls == []
    assert (row["not_shown"], row["not_read"]) == (
        ["Length"],
        ["Supply voltage", "Standby current"],
    )

    server.answer = lambda _: says(Weight="13g", Length="48.5mm")
    row = run(folder, server, folder.with_name("second.jsonl"), check="strict").rows["A"]
    assert len(ocr_calls) == 1
    assert values_of(row) == [("Length", "48.5mm")]
    assert values_of(row, "held") == [("Weight", "13g")]


@pytest.mark.slow
def test_a_photo_that_lies_on_its_side_is_read(folder):
    plate = Image.new("RGB", (500, 200), "silver")
    font = ImageFont.truetype(font_files("en")[0], 28)
    ImageDraw.Draw(plate).text(
        (30, 40), "Supply voltage: 24 V\nWeight: 96 kg", "black", font, spacing=30
    )
    for name, degrees in ("A", 90), ("B", -90):
        (folder / name).mkdir()
        plate.rotate(degrees, expand=True).save(folder / name / "plate.png")
    for row in run(folder, models=[]).rows.values():
        assert values_of(row) == [("Supply voltage", "24 V"), ("Weight", "96 kg")]


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    """The products.jsonl of a drawn catalogue, which has the right values too."""
    try:
        font_files("zh")
    except ReelvecError as error:
        needs_program(False, str(error))
    return write_catalogue(tmp_path_factory.mktemp("catalogue"), 4, seed=5)


@pytest.fixture(scope="module")
def ocr_rows(listing, tmp_path_factory):
    """The output file of the OCR reader for that catalogue."""
    out = tmp_path_factory.mktemp("ocr") / "out.jsonl"
    assert "it cannot see" in cli("extract", listing, "-o", out).stderr
    return out


@pytest.mark.slow
def test_a_catalogue_is_drawn_the_same_from_the_same_seed(listing, tmp_path):
    first_line = listing.read_bytes().splitlines(keepends=True)[0]
    assert write_catalogue(tmp_path, 1, seed=5).read_bytes() == first_line


@pytest.mark.slow
def test_real_ocr_reads_a_drawn_catalogue(listing, ocr_rows):
    scores = evaluate(Scoring(predictions=ocr_rows, gold=listing))["strict"]
    assert scores["recall"] >= 0.85
    assert scores["precision"] >= 0.97


@pytest.mark.slow
def test_each_value_of_real_ocr_has_a_box_on_its_image(ocr_rows):
    tops = []
    for row in rows_of(ocr_rows).values():
        for value in row["prediction_cpv_results"]:
            for evidence in value["evidence"]:
                _, top, _, bottom = evidence["box"]
                _, height = evidence["image_size"]
                assert 0 <= top < bottom <= height
                tops.append(top)
    assert max(tops) > 1200  # past a banner's first tile


@pytest.mark.slow
def test_the_check_holds_planted_mistakes_and_keeps_right_values(listing, ocr_rows, tmp_path):
    cache = ocr_rows.with_name("out.jsonl.cache")
    planted = check_planted(listing, tmp_path / "planted.jsonl", cache, 0)
    assert planted["wrong_removed"] >= 0.9, json.dumps(planted["errors"])
    assert planted["right_kept"] >= 0.95
