"""What the OCR reader makes of layouts and labels, on made-up lines of text."""

import cmath
import math

import pytest

from reelvec.extract.claims import merge_claims
from reelvec.extract.ocr.labels import LabelMatcher
from reelvec.extract.ocr.reader import claims_from
from reelvec.extract.ocr.terms import glossary, terms_in
from support.products import PAGE, product_of, reading_of, text_of

NAMES = "型号,额定电压,功率,净重,颜色,工作温度,材质,输出电流,Speed"
# Each grid, with what is read from it as NAME=VALUE or NAME=VALUE@VARIANT.
LAYOUTS = {
    "功率|1.5kW\n功率因数|0.8\n最大功率|3kW\n颜色|红色": "功率=1.5kW 颜色=红色",
    "颜色|红色|款式|立式\n功率|2kW|保修|1年": "颜色=红色 功率=2kW",
    "功率|批次|净重(kg)\n2kW|A77|3.5": "功率=2kW 净重=3.5kg",
    "型号|功率(kW)\nA-1|1.5\nA-2|2.2\n注:误差5%": (
        "型号=A-1@A-1 型号=A-2@A-2 功率=1.5kW@A-1 功率=2.2kW@A-2"
    ),
    "型号|A-1|A-2\n功率|1kW|2kW": "型号=A-1@A-1 型号=A-2@A-2 功率=1kW@A-1 功率=2kW@A-2",
    "项目|单位|数值|测试条件\n功率|kW|1.5|25℃\n净重|kg|3|/": "功率=1.5kW 净重=3kg",
    "功率|净重\n(kW)|(kg)\n1.5|3": "功率=1.5kW 净重=3kg",
    "电压：220V 功率:2kW，毛重:9kg": "额定电压=220V 功率=2kW",
    "额定电压220V，功率3kW 保修 1年": "额定电压=220V 功率=3kW",
    "功率强劲 材质放心\nPower your home\nPower Factor 0.8\nTop Speed: 9": "",
    "功率 Power|6, 10, 16W\n颜色|/\n材质|": "功率=6W 功率=10W 功率=16W",
    "功率|2kW\n随机配件\n功率|5W": "功率=2kW",
    "功率|2kW\n包装信息\n功率|5W\n净重|3kg": "功率=2kW 净重=3kg",
    "项目|本产品|普通产品\n功率|2kW|1kW": "功率=2kW",
    "净重/毛重|3.2/4.1kg\n功率|1,5kW": "净重=3.2kg 功率=1,5kW",
    "序号|型号\n1|A-1\n2|A-2": "型号=A-1@A-1 型号=A-2@A-2",
    "Item|Symbol|Min|Max|Unit\nPower|Pd|2|5|W": "功率=2~5W",
    "输出：电压 12V 电流 2A\n电池：功率 5W\n输入：电流 1A": "额定电压=12V 输出电流=2A",
    "Output: Power 3W\nAccessory: Speed 9rpm": "功率=3W",
    "电压|12V\n额定电压|24V": "额定电压=24V",
    "Parameter|Symbol|Conditions|Min|Typ|Max|Unit\nPower|Pd|Vcc=5V|2|3|5|W": "功率=3W",
    "参数|最小|典型|最大|单位\n工作温度|-20|25|85|℃": "工作温度=-20~85°C",
    "净|重|3kg\n颜 色|红色(哑光)": "净重=3kg 颜色=红色",
    "Net weight(净重)|6.6 lbs / 3 kg\nSpeed|Approx.900rpm at 12V": "净重=3kg Speed=Approx.900rpm",
    "Input: 100-240V 50/60Hz\nOutput: 12V 2A": "额定电压=100-240V 输出电流=2A",
    "【颜 色】红色\n【净重】3kg": "颜色=红色 净重=3kg",
    "RPM|1450|kW|0.75": "Speed=1450RPM 功率=0.75kW",
    "Quiet motor\n1450r/min": "Speed=1450r/min",
    "From 900r/min\nUp to 1450r/min": "",
}
RULED_LAYOUTS = {
    "型号|输出|<|净重 KG\n^|功率(W)|电流(A)|^\nA-1|60|5|1.5\nA-2|120|10|2": (
        "型号=A-1@A-1 型号=A-2@A-2 功率=60W@A-1 功率=120W@A-2 输出电流=5A@A-1 输出电流=10A@A-2 "
        "净重=1.5KG@A-1 净重=2KG@A-2"
    ),
    "Parameter|Value|<|Units\n^|A-1|A-2|^\nPower|1|2|W\nSpeed|900|<|rpm": (
        "功率=1W@A-1 功率=2W@A-2 Speed=900rpm"
    ),
    "输入|电流|1A\n^|频率|50Hz\n输出|电流|2A\n^|纹波|5mV": "输出电流=2A",
    "温度|工作|0~40℃\n^|存储|-20~60℃": "工作温度=0~40°C",
}


def tilted(line, degrees):
    turn = cmath.rect(1, math.radians(degrees))
    corners = []
    for x, y in zip(line.corners[::2], line.corners[1::2], strict=True):
        point = complex(x, y) * turn
        corners += [point.real, point.imag]
    return line._replace(corners=tuple(corners))


def claims_in(text, names=NAMES):
    product = product_of(names)
    return claims_from(product, {PAGE: reading_of(text, product)})


def read(text):
    """Return the claims as the tables above spell them."""
    claims = [claim for claim in claims_in(text) if not claim.held]
    found = [f"{claim.name}={claim.value}@{claim.variant}".rstrip("@") for claim in claims]
    return sorted({entry.replace(" ", "") for entry in found})


@pytest.mark.parametrize("degrees", [0, 5, 90])
@pytest.mark.parametrize("grid", LAYOUTS)
def test_labels_pair_with_their_values(grid, degrees):
    text = text_of(grid)
    text = text._replace(lines=[tilted(line, degrees) for line in text.lines])
    assert read(text) == sorted(LAYOUTS[grid].split())


@pytest.mark.parametrize("grid", RULED_LAYOUTS)
def test_a_heading_reaches_all_that_it_spans(grid):
    assert read(text_of(grid, is_ruled=True)) == sorted(RULED_LAYOUTS[grid].split())


@pytest.mark.parametrize(
    ("name", "fitting", "others"),
    [
        ("Net weight", "N.W.;净重;Weight (net);Unit wt.;Net mass, kg", "G.W.;Shipping weight;Tare"),
        (
            "工作温度",
            "Operating temp.;使用温度范围;Temperature (Operation)",
            "存储温度;温度精度;色温",
        ),
        (
            "Input voltage",
            "Vin;输入电压;Voltage of the input;Input votlage",
            "Output voltage;Input current",
        ),
        ("Power", "Wattage;额定功率;Power(功率)", "Power factor;Standby power;Power cord"),
        ("IP rating", "Degree of protection;防护等级", "IP address;Insulation class"),
    ],
)
def test_a_label_reaches_the_property_that_it_means(name, fitting, others):
    labels = LabelMatcher(product_of([name]))
    assert [label for label in fitting.split(";") if name not in labels.fits(label)] == []
    assert [label for label in others.split(";") if name in labels.fits(label)] == []


@pytest.mark.parametrize(
    ("grid", "check"),
    [
        ("净重|3kg", "confirmed"),
        ("N.W.|3kg", "relabelled"),
        ("Only 3kg", "elsewhere"),
        ("净重|3", "unverified"),
        ("净重|3kg\n颜色|红\n净重|4kg", "unverified"),
    ],
)
def test_only_a_whole_undisputed_value_under_its_own_name_is_confirmed(grid, check):
    assert {claim.check for claim in claims_in(text_of(grid), ["净重"])} == {check}


@pytest.mark.parametrize(
    ("grid", "variant", "reported", "reason"),
    [
        ("Model|A-1|B-20\nSpeed|9rpm|12rpm", "B-20", ["12rpm"], "another variant"),
        ("Model|A-1|B-20\nSpeed|9rpm|12rpm", "C-3", [], "does not name the product's variant"),
        ("Speed|900", "", [], "unit is not printed"),
    ],
)
def test_a_value_in_doubt_is_held_with_its_reason(grid, variant, reported, reason):
    product = product_of(["Speed"], variant=variant)
    claims = claims_from(product, {PAGE: reading_of(text_of(grid), product)})
    values = merge_claims(product, claims, None)
    assert [value.text for value in values if not value.held] == reported
    assert reason in values[0].held


@pytest.mark.parametrize(
    ("name", "printed", "reported"),
    [
        ("Resistance", ">10⁹ Ω", [">10^9 Ω"]),
        ("Power", "1½ HP", ["1 1/2 HP"]),
        ("Power", "25² W", []),
        ("Length", "10 +0.2/-0.1 mm", []),
        ("Temperature", "-40 ÷ +85 °C", []),
        ("Temperature", "零下20℃", ["零下20°C"]),
        ("Weight", "0,125 kg", ["0,125 kg"]),
        ("Weight", "1 250,5 kg", ["1 250,5 kg"]),
        ("Weight", "2 lb 4 oz", []),
        ("Time", "不少于120小时", ["不少于120小时"]),
        ("Weight", "under 5 kg", ["under 5 kg"]),
    ],
)
def test_no_part_of_a_number_is_reported_as_the_number(name, printed, reported):
    claims = claims_in(text_of(f"{name}|{printed}"), [name])
    assert [claim.value for claim in claims if not claim.held] == reported


def test_each_limit_goes_to_the_property_that_names_it():
    text = text_of("Parameter|Min|Typ|Max|Unit\nVoltage|3.0|3.3|3.6|V\nCurrent|1|2|-|A")
    claims = claims_in(text, "Voltage,Min voltage,Max voltage,Max current")
    values = {claim.name: claim.value for claim in claims}
    assert values == {"Voltage": "3.3V", "Min voltage": "3.0V", "Max voltage": "3.6V"}


def test_each_term_of_the_glossary_reads_as_itself():
    terms = glossary().nouns | glossary().qualifiers
    assert [term for term in terms if list(terms_in(term)) != [term]] == []
    named = glossary().neutral | glossary().mild | glossary().telling | glossary().parts
    assert named.union(*glossary().kin, *glossary().opposites) <= terms


def test_a_label_that_fits_two_properties_alike_gives_neither():
    text = text_of("Material|Brass")
    assert claims_in(text, ["Seal material"])
    assert not claims_in(text, ["Seal material", "Stem material"])
