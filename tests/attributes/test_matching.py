"""The strict rules and the paper's, on the values of one property."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelvec.evals.attributes.matching import paper_matches, strict_matches
from reelvec.extract import same_value

VALUE_LISTS = st.lists(
    st.sampled_from(["1m", "100cm", "1000mm", "1mm", "10mm", "红", "0.1cm"]), max_size=6
)


@given(VALUE_LISTS, VALUE_LISTS)
def test_strict_matching_is_one_to_one_and_leaves_no_pair(predicted, gold):
    wrong, missed = strict_matches("x", predicted, gold, None)
    assert len(predicted) - len(wrong) == len(gold) - len(missed)
    assert not any(same_value("x", value, known) for value in wrong for known in missed)
    wrong_in_reverse, _ = strict_matches("x", predicted[::-1], gold, None)
    assert len(wrong_in_reverse) == len(wrong)


@pytest.mark.parametrize(
    ("predicted", "gold", "matches"),
    [
        ("abcxy", "abcde", 0),
        ("abcx", "abcde", 1),
        ("不锈钢304", "304不锈钢", 1),
        ("1米", "1.0M", 1),
        ("/", "-", 0),
    ],
)
def test_the_papers_character_f1_must_be_above_three_fifths(predicted, gold, matches):
    assert paper_matches("x", [predicted], [gold], None) == matches
