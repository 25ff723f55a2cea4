"""Parsing a model's answer, whole or cut off."""

import json

import pytest

from reelvec.extract.answers import salvage_entries, whole_entries

VALUES = {"A": 125, "B": "-1.50mm", "C": "304L"}
ENTRIES = [{"name": name, "value": value, "variant": "X1"} for name, value in VALUES.items()]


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
    found = [(entry.name, entry.value) for entry in whole_entries(text)]
    assert found == [("A", "1.10"), ("A", "2")]


@pytest.mark.parametrize("answer", [VALUES, {"attributes": ENTRIES}], ids=["mapping", "entries"])
def test_a_cut_at_any_place_invents_no_value(answer):
    text = json.dumps(answer)
    whole = whole_entries(text)
    for end in range(len(text)):
        assert whole_entries(text[:end]) is None
        salvaged = salvage_entries(text[:end])
        assert salvaged == whole[: len(salvaged)]
    assert salvage_entries(text[:-1]) == whole
