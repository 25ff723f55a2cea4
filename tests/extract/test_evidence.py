"""The evidence check, on made-up lines of text."""

import pytest

from reelvec.extract.claims import Claim, merge_claims
from reelvec.extract.images import Tile
from reelvec.extract.ocr.evidence import check_claims
from support.products import PAGE, product_of, reading_of, text_of

PRODUCT = product_of("型号,额定电压,功率,净重,颜色,工作温度,最高温度,材质,噪音,直径,Speed,Grip")
SHEET = """
YE3-90L 销量10000台
额定电压|AC220/380V
功率(kW)|1.5
工作温度|-20~60℃
N.W.|12.5kg
毛重|14kg
材质|优质316L不锈钢
噪音|≤55dB
Gx|7N
1450r/min
φ24.5
"""


def checked(claim, text, product=PRODUCT, strictness="strict"):
    claim.tiles = [Tile(PAGE, PAGE.whole)]
    return check_claims([claim], {PAGE: [reading_of(text, product)]}, strictness)


@pytest.mark.parametrize(
    ("name", "value", "printed", "check"),
    [
        ("功率", "1500W", "", "confirmed"),
        ("功率", "1.5", "", "confirmed"),
        ("功率", "15kW", "功率 15kW", "not_found"),
        ("功率", "1.5W", "", "not_found"),
        ("功率", "14kg", "毛重 14kg", "other_row"),
        ("功率", "1450rpm", "", "other_row"),
        ("额定电压", "AC220/380V", "", "confirmed"),
        ("额定电压", "380V", "", "elsewhere"),
        ("额定电压", "DC220V", "", "not_found"),
        ("工作温度", "-20℃至60℃", "", "confirmed"),
        ("工作温度", "20~60℃", "", "not_found"),
        ("最高温度", "60℃", "", "elsewhere"),
        ("净重", "12.5kg", "", "relabelled"),
        ("净重", "14kg", "净重 14kg", "other_row"),
        ("净重", "14kg", "毛重 14kg", "other_row"),
        ("净重", "两百公斤", "", "not_found"),
        ("噪音", "55dB", "", "elsewhere"),
        ("噪音", "≥55dB", "", "not_found"),
        ("Grip", "7N", "Gx 7N", "relabelled"),
        ("Grip", "7N", "", "elsewhere"),
        ("Grip", "12.5kg", "N.W. 12.5kg", "other_row"),
        ("Speed", "1450rpm", "", "elsewhere"),
        ("直径", "24.5mm", "", "elsewhere"),
        ("直径", "24mm", "", "not_found"),
        ("型号", "YE3-90L", "", "elsewhere"),
        ("型号", "YE3-9OL", "", "elsewhere"),
        ("型号", "YE3-90", "", "not_found"),
        ("材质", "316不锈钢", "", "not_found"),
        ("颜色", "蓝色", "", "unverified"),
    ],
)
def test_a_number_is_held_only_on_evidence_against_it(name, value, printed, check):
    [claim] = checked(Claim(name, value, printed), text_of(SHEET))
    assert claim.check == check
    assert bool(claim.place) == (check not in ("not_found", "unverified"))
    assert bool(claim.held) == (check in ("not_found", "other_row"))
    [loose] = checked(Claim(name, value, printed), text_of(SHEET), strictness="loose")
    assert bool(loose.held) == (check == "not_found")


@pytest.mark.parametrize(
    ("name", "grid", "value", "check"),
    [
        ("Power", "Power|5 mW", "5MW", "not_found"),
        ("Power", "Power|1 1/2 HP", "1/2HP", "elsewhere"),
        ("Voltage", "Voltage|220V (not 110V)", "110V", "elsewhere"),
        ("Thread", "Thread|M12×1.5", "M12×15", "not_found"),
        ("Voltage", "Voltage|3V3", "3.3V", "elsewhere"),
        ("Warranty", "Warranty|two years", "2 years", "elsewhere"),
        ("Weight", "Weight|0,125 kg", "0.125kg", "confirmed"),
        ("Weight", "Weight (kg)|1 250", "250kg", "not_found"),
        ("Weight (kg)", "Weight (g)|500", "500", "not_found"),
        ("Min voltage", "Item|Min|Typ|Max|Unit\nVoltage|3|4|5|V", "3V", "relabelled"),
        ("Max voltage", "Item|Min|Typ|Max|Unit\nVoltage|3|4|5|V", "3V", "other_row"),
    ],
)
def test_only_the_whole_printed_number_is_confirmed(name, grid, value, check):
    text = text_of(f"{grid}\n\n\n\n\n\nColour|Red")
    [claim] = checked(Claim(name, value), text, product_of([name]))
    assert claim.check == check


def test_a_page_that_was_not_read_well_holds_nothing():
    text = text_of(SHEET)
    blurred = [line._replace(scores=[0.6] * len(line.text)) for line in text.lines]
    for lines in blurred, []:
        [claim] = checked(Claim("功率", "15kW"), text._replace(lines=lines))
        assert (claim.check, claim.held) == ("unverified", "")


@pytest.mark.parametrize(
    ("variant", "check"), [("a2", "confirmed"), ("A-1", "other_row"), ("", "confirmed")]
)
def test_a_number_must_be_in_the_row_of_the_variant_that_is_claimed(variant, check):
    [claim] = checked(Claim("功率", "2kW", variant=variant), text_of("型号|功率\nA-1|1kW\nA-2|2kW"))
    assert claim.check == check


@pytest.mark.parametrize(
    ("variant", "rows"), [("A1", ("A-1", "A-2")), ("1N4001", ("4001", "4002"))]
)
def test_ocr_says_whose_row_a_value_is_in_when_the_model_does_not(variant, rows):
    product = product_of("型号,功率,净重", variant=variant)
    text = text_of("型号|功率|净重\n{}|1kW|5kg\n{}|2kW|5kg".format(*rows))
    claims = checked(Claim("功率", "2kW"), text, product) + checked(
        Claim("净重", "5kg"), text, product
    )
    power, weight = merge_claims(product, claims, None)
    assert (power.text, bool(power.held)) == ("2kW", True)
    assert (weight.text, bool(weight.held)) == ("5kg", False)
