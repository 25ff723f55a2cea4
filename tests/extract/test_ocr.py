"""Layouts and the evidence check, on made-up OCR lines and on drawn images."""

import cmath
import json
import math

import pytest

from reelvec import ReelvecError
from reelvec.evals.attributes import Scoring, evaluate
from reelvec.extract.claims import Claim, merge_claims
from reelvec.extract.images import Page, Tile
from reelvec.extract.ocr import values_in
from reelvec.extract.ocr.evidence import PageEvidence, check_claims, reason_to_hold
from reelvec.extract.ocr.layout import Layout
from reelvec.extract.products import Product
from reelvec.extract.schema import make_schema
from reelvec_bench.benchmarks.extract import check_planted
from reelvec_bench.fixtures.catalogue import font_files, write_catalogue
from support.commands import cli
from support.products import lines_of, rows_of
from support.programs import needs_program

SCHEMA = make_schema("型号,额定电压,功率,净重,颜色,工作温度,材质,输出电流,Power,Speed")
# Each grid, with what is read from it as NAME=VALUE or NAME=VALUE@VARIANT.
LAYOUTS = {
    "功率|1.5kW\n功率因数|0.8\n最大功率|3kW\n颜色|红色": "功率=1.5kW 颜色=红色",
    "颜色|红色|款式|立式\n功率|2kW|保修|1年": "颜色=红色 功率=2kW",
    "功率|货号|净重(kg)\n2kW|A77|3.5": "功率=2kW 净重=3.5kg",
    "型号|功率(kW)\nA-1|1.5\nA-2|2.2\n注:误差5%": (
        "型号=A-1@A-1 型号=A-2@A-2 功率=1.5kW@A-1 功率=2.2kW@A-2"
    ),
    "型号|A-1|A-2\n功率|1kW|2kW": "型号=A-1@A-1 型号=A-2@A-2 功率=1kW@A-1 功率=2kW@A-2",
    "项目|单位|数值|测试条件\n功率|kW|1.5|25℃\n净重|kg|3|/": "功率=1.5kW 净重=3kg",
    "功率|净重\n(kW)|(kg)\n1.5|3": "功率=1.5kW 净重=3kg",
    "电压：220V 功率:2kW，毛重:9kg": "额定电压=220V 功率=2kW",
    "额定电压220V，功率3kW 保修 1年": "额定电压=220V 功率=3kW",
    "功率强劲 材质放心\nPower your home\nMax Power 5kW\nPower Factor 0.8\nTop Speed: 9": "",
    "功率 Power|6, 10, 16W\n颜色|/\n材质|": "功率=6W 功率=10W 功率=16W",
    "功率|2kW\n随机配件\n功率|5W": "功率=2kW",
    "功率|2kW\n包装信息\n功率|5W\n净重|3kg": "功率=2kW 净重=3kg",
    "项目|本产品|普通产品\n功率|2kW|1kW": "功率=2kW",
    "净重/毛重|3.2/4.1kg\n功率|1,5kW": "净重=3.2kg 功率=1,5kW",
    "序号|型号\n1|A-1\n2|A-2": "型号=A-1@A-1 型号=A-2@A-2",
    "Item|Symbol|Min|Max|Unit\nPower|Pd|2|5|W": "Power=2W@Min Power=5W@Max",
    "输出：电压 12V 电流 2A\n电池：功率 5W\n输入：电流 1A": "额定电压=12V 输出电流=2A",
    "Output: Power 3W\nAccessory: Speed 9rpm": "Power=3W",
    "电压|12V\n额定电压|24V": "额定电压=24V",
}


def tilted(line, degrees):
    turn = cmath.rect(1, math.radians(degrees))
    corners = []
    for x, y in zip(line.corners[::2], line.corners[1::2], strict=True):
        point = complex(x, y) * turn
        corners += [point.real, point.imag]
    return line._replace(corners=tuple(corners))


@pytest.mark.parametrize("degrees", [0, 5])
@pytest.mark.parametrize("grid", LAYOUTS)
def test_labels_pair_with_their_values(grid, degrees):
    lines = [tilted(line, degrees) for line in lines_of(grid)]
    found = []
    for pair in Layout(lines, SCHEMA).pairs:
        variant = f"@{pair.variant}" if pair.variant else ""
        found += [f"{pair.name}={value}{variant}" for value in values_in(pair)]
    assert sorted(found) == sorted(LAYOUTS[grid].split())


SHEET = """
YE3-90L 销量10000台
额定电压|AC220/380V
功率(kW)|1.5
工作温度|-20~60℃
N.W.|12.5kg
毛重|14kg
材质|优质316L不锈钢
1450r/min
"""


@pytest.mark.parametrize(
    ("name", "value", "printed", "check", "is_held"),
    [
        ("功率", "1500W", "", "confirmed", False),
        ("功率", "1.5", "", "confirmed", False),
        ("功率", "15kW", "功率 15kW", "not_found", True),
        ("功率", "1.5W", "", "other_row", True),
        ("功率", "14kg", "毛重 14kg", "other_row", True),
        ("额定电压", "380V", "", "confirmed", False),
        ("额定电压", "AC220V", "", "confirmed", False),
        ("额定电压", "DC220V", "", "not_found", True),
        ("工作温度", "-20℃至60℃", "", "confirmed", False),
        ("工作温度", "20~60℃", "", "not_found", True),
        ("工作温度", "60℃", "", "not_found", True),
        ("净重", "12.5kg", "N.W.: 12.5kg", "relabelled", False),
        ("净重", "14kg", "净重 14kg", "other_row", True),
        ("净重", "1.5kg", "功率(kW) 1.5", "other_row", True),
        ("Speed", "1450rpm", "", "elsewhere", True),
        ("型号", "YE3-90L", "", "elsewhere", False),
        ("型号", "YE3-90", "", "not_found", True),
        ("材质", "316L不锈钢", "", "confirmed", False),
        ("材质", "316不锈钢", "", "not_found", True),
        ("净重", "两百公斤", "", "not_found", True),
        ("Speed", "10000", "", "not_found", True),
        ("颜色", "蓝色", "", "not_found", False),
    ],
)
def test_a_number_must_be_in_its_own_row(name, value, printed, check, is_held):
    claim = Claim(name, value, printed)
    claim.check, places = PageEvidence(lines_of(SHEET), SCHEMA).check(claim)
    assert claim.check == check
    assert bool(places) == (check != "not_found")
    assert bool(reason_to_hold(claim, "strict")) == is_held
    assert bool(reason_to_hold(claim, "loose")) == (is_held and check != "elsewhere")


@pytest.mark.parametrize(
    ("variant", "check"), [("a2", "confirmed"), ("A-1", "other_row"), ("", "confirmed")]
)
def test_a_number_must_be_in_the_row_of_the_variant_that_is_claimed(variant, check):
    evidence = PageEvidence(lines_of("型号|功率\nA-1|1kW\nA-2|2kW"), SCHEMA)
    assert evidence.check(Claim("功率", "2kW", variant=variant)).check == check


def test_ocr_says_whose_row_a_value_is_in_when_the_model_does_not():
    page = Page("a.png", "", None, "", (9, 9), (), "")
    evidence = PageEvidence(lines_of("型号|功率|净重\nA-1|1kW|5kg\nA-2|2kW|5kg"), SCHEMA)
    tiles = [Tile(page, page.whole)]
    claims = [Claim("功率", "2kW", tiles=tiles), Claim("净重", "5kg", tiles=tiles)]
    checked = check_claims(claims, {page: evidence}, "strict")
    power, weight = merge_claims(Product("sku", (), SCHEMA, variant="A1"), checked, None)
    assert power.text == "2kW"
    assert power.held
    assert weight.text == "5kg"
    assert not weight.held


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
    page = ocr_rows.with_name("out.review.html").read_text("utf-8")
    assert page.count('class="box ') == len(tops)


@pytest.mark.slow
def test_the_check_holds_planted_mistakes_and_keeps_right_values(listing, ocr_rows, tmp_path):
    cache = ocr_rows.with_name("out.jsonl.cache")
    planted = check_planted(listing, tmp_path / "planted.jsonl", cache, 0)
    assert planted["wrong_removed"] >= 0.9, json.dumps(planted["errors"])
    assert planted["right_kept"] >= 0.95
