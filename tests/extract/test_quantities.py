"""Values as numbers: the right ones in the right unit, or none."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelvec.extract.quantities import in_unit, quantity_of
from reelvec.extract.schema import Property


@pytest.mark.parametrize(
    ("name", "schema_unit", "value", "unit", "fields"),
    [
        ("Weight", "kg", "500克", "kg", {"number": 0.5}),
        ("Weight (g)", "", "0.05 kg", "g", {"number": 50}),
        ("Weight (g)", "kg", "50", "kg", {"number": 0.05}),
        ("Mass", "", "34,000 kg", "kg", {"number": 34000}),
        ("Power", "W", "1,5 kW", "W", {"number": 1500}),
        ("Length", "mm", "10M", "mm", {"number": 10000}),
        ("Port", "mm", '1 1/2"', "mm", {"number": 38.1}),
        ("Bore", "", "Φ20mm", "mm", {"number": 20}),
        ("Voltage", "", "AC220V", "V", {"number": 220}),
        ("Capacity", "", "316L", "L", {"number": 316}),
        ("Capacitance", "F", "15 pF", "F", {"number": 1.5e-11}),
        ("Service factor", "", "1.25", "", {"number": 1.25}),
        ("寿命", "", "1.2万次", "次", {"number": 12000}),
        ("Count", "pcs", "24", "pcs", {"number": 24}),
        ("Noise", "dB", "38.3db", "dB", {"number": 38.3}),
        ("水温", "℃", "90度", "°C", {"number": 90}),
        ("Weight", "", "约5kg", "kg", {"number": 5, "approximate": True}),
        ("Noise", "", "不大于55dB", "dB", {"max": 55}),
        ("Power", "W", ">1kW", "W", {"min": 1000, "exclusive": True}),
        ("Power", "kW", "5.5-75kw", "kW", {"min": 5.5, "max": 75}),
        ("Temperature", "", "0° to 70°C", "°C", {"min": 0, "max": 70}),
        ("Temperature", "°C", "-40 to +212 °F", "°C", {"min": -40, "max": 100}),
        ("Temperature", "°F", "0~-10℃", "°F", {"min": 14, "max": 32}),
        ("Temperature", "°F", "20±5°C", "°F", {"number": 68, "plus_minus": 9}),
        ("Voltage", "", "380V±15%", "V", {"number": 380, "plus_minus": 57}),
        ("Error", "", "±0.5mm", "mm", {"plus_minus": 0.5}),
        ("Size", "cm", "38*38*24mm", "cm", {"size": [3.8, 3.8, 2.4]}),
        ("Size", "", "1m x 20cm", "cm", {"size": [100, 20]}),
        ("Frequency", "", "50/60Hz", "Hz", {"parts": [50, 60]}),
    ],
)
def test_numbers(name, schema_unit, value, unit, fields):
    assert quantity_of(Property(name, unit=schema_unit), value) == fields | {"unit": unit}


@pytest.mark.parametrize(
    ("name", "schema_unit", "values"),
    [
        ("Material", "", ["316L", "304", "6061-T6"]),
        ("Body", "", ["316L", "2B", "304不锈钢", "0402", "M8", "DN25", "IP21", "4006381333931"]),
        ("Network", "", ["4G", "10M", "4K", "1080P", "5 in 1", "USB 2.0", "1.2.3"]),
        ("准确度等级", "", ["0.2S级", "5A", "1"]),
        ("Made", "", ["12/2015", "2020-01-05", "2020-01", "2011年06月"]),
        ("x", "", ["1,5", "1/2", "1/4W", '3/4-1"', "2×18W", "2-3万", "10-0.1mm", "≤5~8mm", "16:1"]),
        ("x", "", ["5kg (net)", "2h30min", "5V/2A", "1m-20", '11/16-3/4"', "", "red"]),
        ("Weight", "kg", ["500", "5 W", "5 pcs"]),
        ("Storage", "G", ["1T"]),
        ("Temperature rise", "°C", ["80K", "18°F"]),
        ("Humidity", "%", ["50±5%"]),
    ],
)
def test_no_number_rather_than_a_wrong_one(name, schema_unit, values):
    item = Property(name, unit=schema_unit)
    assert {value: found for value in values if (found := quantity_of(item, value))} == {}


def test_a_bare_number_takes_only_a_unit_that_its_label_bears_out():
    weight = Property("Weight", unit="kg")
    assert quantity_of(weight, "5", ["重量 KG 5"]) == {"number": 5, "unit": "kg"}
    assert quantity_of(weight, "500", ["Weight (g) 500"]) is None
    assert quantity_of(Property("Weight (kg)"), "500", ["Weight (g) 500"]) is None


def test_a_quantity_converts_whole_or_not_at_all():
    length = {"number": 1, "plus_minus": 0.1, "unit": "cm"}
    assert in_unit("x", length, "mm") == {"number": 10, "plus_minus": 1, "unit": "mm"}
    assert in_unit("x", length, "kg") is None


SCRAPS = [*'019.,-+±~×/ "%°CFmMK≤<万φ٣', "kg", "e+99", "×10^", "dB", "度", "分", "\ud800"]
texts = st.lists(st.sampled_from(SCRAPS), max_size=8).map("".join)


@given(st.sampled_from(["x", "温度", "Model", "L (m)"]), texts, texts)
def test_any_text_gives_plain_json(name, unit, value):
    quantity = quantity_of(Property(name, unit=unit), f"1{value}")
    assert json.loads(json.dumps(quantity, allow_nan=False)) == quantity
