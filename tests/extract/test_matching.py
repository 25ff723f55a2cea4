"""The strict matcher, and the notation that it reads.

All verdicts on pairs of values, here and in value_pairs.tsv, are model-labelled.
"""

from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reelvec
from reelvec.extract.matching import meaning_of, same_figures, same_value, tokenize_value
from reelvec.extract.notation import (
    _WORDS_AFTER_NUMBER,
    _WORDS_BEFORE_NUMBER,
    respell,
    split_values,
)

PAIRS = Path(__file__).parents[1] / "attributes/golden/value_pairs.tsv"
# Cases are parted by semicolons and lines. Each is NAME|VALUE|VALUE.
SAME = """
x|100 MOhm|100MΩ; 扭矩|50NM|50N·m; 材料厚度(mm)|2|2mm; No load current|2.0A|2A; x|1,5 L|1500mL
x|(0~1.6)MPa|0-16bar; x|100x200(mm)|10×20cm; x|50 kg maximum|≤50kg; x|99%min|≥99%; x|1 200 mm|1.2m
x|100VAC-240VAC|AC100-240V; x|3AC380V|3AC 380V; x|10%RH~90%RH|10-90%; x|-20℃——60℃|-20~60℃
x|1/2"-3/4"|1/2-3/4"; 温度|60度|60 deg C; x|1450转每分钟|1450rpm; x|1百万次|100万次
x|ABS塑料|塑料ABS
x|3.30V|3.3v; x|.5mm|0.5 mm; x|2.5cm|25毫米; x|0.6MPa|600kPa; x|1.6Mpa|16bar; x|2h|120分钟
x|10KΩ|10000欧姆; x|4.7uF|4700nF; x|2000MAH|2Ah; x|500ML|0.5升; x|10MM|1cm; 线长|5M|5米
x|2.4GHz|2400mhz; x|1年|12个月; x|2 years|24 months; x|1in|25.4mm; x|3/4"|0.75英寸
x|1-1/2"|1½ inch; x|0℃|32℉; x|-40℃|-40°F; x|负0.08MPa|-80kPa; x|零下10℃至50℃|-10~+50°C
x|-40℃--10℃|-40~-10℃; x|5 to 50 mm|5–50mm; x|不小于95%|≥95%; x|95%以上|>=95%
x|55dB max|≤55分贝; x|小于3mm|<3mm; x|up to 5 kg|≤5000g; x|不低于零下20℃|≥-20℃; x|正负2%|±2%
x|10±0.5mm|10mm+/-0.5mm; x|80目-100目|80~100目; x|1-2万次|10000~20000次; x|2.5万小时|25,000h
x|1,000,000次|100万次; x|AC220V|220VAC; x|交流380伏|380V AC; x|DC 12V|12vdc
x|AC100-240V|100~240VAC; x|220/380V|220V/380V; x|1m×2m|1000*2000mm
x|10 x 20 x 30 cm|100X200X300mm; x|Φ20mm|Ø20 mm; x|M10×1.0|m10*1; x|1.2g/cm³|1200kg/m3
x|6m³/h|100L/min; x|1450转/分|1450 RPM; x|50N·m|50Nm; x|2.5平方毫米|2.5mm²; x|三相|3相
x|五层|5层; x|1×10^6Ω|1MΩ; x|10³Pa|10^3Pa; x|Yes|是; x|IP 65|ip65; x|DN-50|DN50
x|100Mbps|100Mb/s; x|Dark Blue|dark-blue; x|1斤|500克; x|220V 50Hz|220V,50HZ
材质|不锈钢316L|316L不锈钢; material|Stainless steel 304|304 stainless steel
型号|Q41F-16P|q41f 16p; 厚度(mm)|1.5|0.15cm; 绝缘等级|F级|F; 连接形式|法兰连接|法兰; 层数|五层|5
外径|φ25mm|25mm; x|1.5 kW|1500 watts; 净含量|500G|0.5kg; Run time|2H|120min; 载重|2T|2000kg
x|10M-20M|10~20M; x(M)|5|5M; x|5M/S|5m/s; x|2M2|2m²; x|Acme Co., Ltd|ACME CO., LTD; 可定制|NO|否
x|10kV·A|10kVA; x|1kW·h|3.6MJ; x|10kgf·cm|0.980665Nm; x|1N/mm²|1MPa; x|5mg/kg|5g/t; 型号|6204M|6204m
"""
DIFFERENT = """
触点(常开/常闭)|1常开|1常闭; 公/母头|M12公|M12母; x|10 MOhm|10 mOhm; x|5Mw|5mw; x|100Kbps|100KBps
公差|Φ20H7|Φ20h7; 螺纹|M8x1-6H|M8x1-6h; x|+0.1 -0.2|+0.1~0.2; x|Ta-20°C|Ta 20°C; x|3AC380V|3380VAC
x|AC220V/24V|220V/AC24V; x|1.2.10|1.2.1; x|V1.10|V1.1; 生产日期|2023.10|2023.1; x|6'|6
x|1.05V|1.5V; x|220/380V|110/190V; x|1/2|2/4; x|0402|402; x|50%|0.5; x|1kVA|1kW; x|50Hz|3000rpm
x|5nm|5Nm; x|1mJ|1MJ; x|2mWh|2MWh; x|8Gb|8GB; x|10Mbps|10MBps; x|10ms|10mS; x|10mm²|10mm
x|5m2|5m3; x|10³|103; x|1½"|11/2"; x|1,5mm|15mm; x|1 5mm|15mm; x|1:10|110; x|1:10|1.10
x|1.2.3|1.23; x|3+1芯|31芯; x|<5mm|≤5mm; x|≥5mm|5mm; x|不大于5mm|大于5mm; x|5mm以上|5mm以下
x|±5%|5%; x|±5V|-5V; x|1000+|1000; x|低温-20℃|低温20℃; x|DC-12V|DC12V; x|min -20°C|min 20°C
x|-20~-10℃|-20~10℃; x|100×50mm|50×100mm; x|10-20mm|10×20mm; x|10/20mm|10-20mm; x|AC220V|220V
x|AC/DC24V|DC24V; x|交流24V|直流24V; x|A+|A; x|A-|A; x|Output 5mW|Output 5MW; x|10±5%|10%±5%
x|20|20mm; x|6901234567890|6901234567891; x|1万次|1千次; x|waterproof|not waterproof
x|toxic|non-toxic; x|含税|不含税; x|1拖2|2拖1; x|10min|≥10; x|1.5|1.5kg; 材质|316L|316000mL
版本|V1.10|V1.1; 型号|LC1-12|LC11-2; 型号|6204-2RS|6204-2Z; 型号|5mW|5MW; 封装|0603|603
防水性能|不防水|防水; 厚度(mm)|1.5|1.5cm; 型号|A1 2|A12; x|+0.1/-0.2|-0.1/+0.2; x|/|-
x|5kg/袋|5kg/箱; 带宽|10M|10m; 电阻|10M|10米; 浓度|5mM|5mm; 浓度|2μM|2um; 容量|4G|4000mg; x|2T|2吨
硬度|2H|120min; x|3D|3天; 元素|Co|CO; 成分|Hf|HF; 触点|NO|否; x|5N·m|5J; x|1kNm|1kJ; x|1V·A|1W
x|5mg/kg|5mL/m3; x|5L/m2|5mm; x|１０Ｍ|10m
"""


def cases(text):
    return [case.strip().split("|") for case in text.strip().replace("\n", ";").split(";")]


def test_the_hard_pairs():
    verdicts = []
    for line in PAIRS.read_text("utf-8").splitlines()[1:]:
        name, first, second, *_, label = line.split("\t")
        verdicts.append((label, reelvec.extract.same_value(name, first, second)))
    assert verdicts.count(("different", False)) == 72
    assert verdicts.count(("same", True)) == 52


def test_other_spellings_of_one_value():
    assert [case for case in cases(SAME) if not same_value(*case)] == []


def test_values_that_only_look_alike():
    assert [case for case in cases(DIFFERENT) if same_value(*case)] == []


numbers = st.decimals("0.001", "99999", places=3)
large_and_small_units = st.sampled_from(
    [("m", "mm"), ("kg", "克"), ("kW", "W"), ("MPa", "kPa"), ("A", "mA")]
)


@given(numbers, numbers, large_and_small_units, st.sampled_from(["", "≤", "≥", "-", "±"]))
def test_a_conversion_is_the_same_and_any_other_number_is_not(number, other, units, mark):
    large, small = units
    value = f"{mark}{number}{large}"
    assert same_value("x", value, f"{mark}{number * Decimal(1000):,} {small}")
    assert same_value("x", value, f"{mark}{other}{large}") == (number == other)
    assert not same_value("x", value, f"{mark}{number}{small}")
    assert same_value("x", value, f"{number}{large}") == (not mark)


@given(
    st.sampled_from(["x", "型号", "厚度(mm)", "等级"]),
    st.text('0123456789.,-+±~×x*/ "%°CmMkVAe^²½万至级不()=<') | st.text(),
)
def test_any_text_has_a_meaning_that_padding_does_not_change(name, text):
    assert meaning_of(name, text) == meaning_of(name, f" {text}\t")
    assert same_figures(name, text, text)


figures = st.from_regex(r"-?[0-9]{1,6}(\.[0-9]{1,4})?", fullmatch=True)
tails = st.from_regex(r" ?([kmMu]?[AVWgmsLxΩ]|%|r/min|VAC|max|m³/h|mm²|℃|°F|m//s)", fullmatch=True)


@given(st.lists(figures, min_size=1, max_size=3), st.sampled_from("×~"), tails)
def test_the_fast_path_for_simple_measures_agrees_with_the_tokenizer(numbers, mark, tail):
    value = mark.join(numbers) + tail
    assert meaning_of("x", value) == tokenize_value(value, is_code=False, default_unit="")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("聚氨酯", "PU", True),
        ("35mm导轨", "3.5cm导轨安装", True),
        ("304不锈钢", "304 stainless steel", True),
        ("304不锈钢", "304L不锈钢", False),
        ("1.5mm厚", "15mm", False),
        ("单相电", "三相电", False),
        ("220V", "市电", False),
        ("十万次", "五万次", False),
        ("1年半", "1年", False),
        ("1 million cycles", "1 billion cycles", False),
        ("不足1MPa", "1MPa", False),
        ("2寸", "2分", False),
        ("5 gallons", "5 quarts", False),
        ("ABCD-100", "WXYZ-100", False),
        ("AC", "DC", False),
        ("一体式", "整体式", True),
        ("5 meters", "5 inches", False),
    ],
)
def test_wording_is_told_from_figures(first, second, same):
    assert same_figures("x", first, second) == same


def test_lists_are_split_but_numbers_and_names_are_not():
    text = "12,000r/min, 1P，2P、钢(304,316); Acme Co., Ltd.,10,20"
    assert split_values(text) == [
        "12,000r/min", "1P", "2P", "钢(304,316)", "Acme Co., Ltd.", "10", "20"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("words_by_mark", "form"), [(_WORDS_BEFORE_NUMBER, "{}5kg"), (_WORDS_AFTER_NUMBER, "5kg{}")]
)
def test_every_plain_wording_of_a_bound_is_respelt(words_by_mark, form):
    for mark, pattern in words_by_mark.items():
        plain_words = [word for word in pattern.split("|") if set(word).isdisjoint("?()\\")]
        for word in plain_words:
            assert respell(form.format(word)) == f"{mark}5kg"
