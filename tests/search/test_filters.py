"""A filter finds what it says, or is an error that names what cannot be done."""

import numpy as np
import pytest
from PIL import Image

from reelvec import Engine, InputError, maintenance
from reelvec.store.filters import check_prefix, parse_where
from reelvec.store.reader import snapshot
from reelvec_bench.benchmarks.search import write_parquet
from support.stores import found_names

METADATA = {
    "int.png": {"year": 2024, "views": 100},
    "float.png": {"year": 2024.0, "age": ">65"},
    "text.png": {"year": "2024", "wow!": "yes"},
    "pandas.png": {"year": "2024.0", "code": "007"},
    "excel.png": {"year": "2024.00", "code": "7"},
    "other.png": {"year": "2024.01", "code": "-3.0"},
}


@pytest.fixture(scope="module")
def found(tiny, tmp_path_factory):
    """Returns the names of the photos in `METADATA` that pass a filter."""
    folder = tmp_path_factory.mktemp("photos")
    for shade, name in enumerate(METADATA):
        Image.new("L", (32, 32), 40 * shade).save(folder / name)
    with Engine(folder / "store", model=tiny) as engine:
        engine.index(folder, metadata=METADATA)
    return lambda where: set(found_names(engine.store, where=where))


@pytest.mark.parametrize("year", [2024, 2024.0, "2024", "2024.0", "2024.000", np.int64(2024)])
def test_a_whole_number_matches_however_it_is_written(found, year):
    assert found({"year": year}) == METADATA.keys() - {"other.png"}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("code=7.0", {"excel.png"}),
        ("code=007", {"pandas.png"}),
        ("code=-3", {"other.png"}),
        ("year=2024.01", {"other.png"}),
        ("year=1999", set()),
        ("age=>65", {"float.png"}),
        ("wow!=yes", {"text.png"}),
        ("year=2024.010", set()),
    ],
)
def test_other_values_are_text(found, text, names):
    assert found(parse_where([text])) == names


def test_an_unknown_key_is_named_beside_the_known_ones(found):
    with pytest.raises(InputError, match="key 'yaer': the keys are 'age', 'code', 'views', 'wow!'"):
        found({"views": 100, "yaer": 2024})


@pytest.mark.parametrize("operator", ["<>", "==", "=>", "~=", "=~", "!==", "~"])
@pytest.mark.parametrize("space", ["", " "])
def test_an_unknown_operator_in_a_text_is_named(found, operator, space):
    with pytest.raises(InputError, match=f"the operator '{operator}' in the filter 'views"):
        found(parse_where(["views=100", f"views{space}{operator}{space}5"]))


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"views": {"$gte": 100}}, "the operator '.gte' in the filter \"views"),
        ({"views": [100, {"$lt": 5}]}, r"the operator '\$lt'"),
        ({"$or": [{"views": 100}]}, r"the operator '\$or'"),
        ({"views": ">=100"}, "the operator .*>="),
        ({"views": [100, None]}, "the filter on 'views' needs a text"),
        ({"views": []}, "the filter on 'views' needs a text"),
        ("views>=100", "must map keys to values, and cannot be 'views>=100'"),
    ],
)
def test_no_part_of_a_filter_is_dropped(found, where, message):
    with pytest.raises(InputError, match=message):
        found(where)


def test_the_start_of_an_imported_id_is_no_relative_path(engine, videos, tiny, tmp_path):
    file = write_parquet(tmp_path / "v.parquet", iter([np.eye(24, dtype=np.float32)]), 0)
    maintenance.import_vectors(engine.store, file, tiny)
    with snapshot(engine.store) as reader:
        check_prefix(reader, "videos/")  # with no file in the store, any prefix may be an id's
    engine.index(videos)
    with snapshot(engine.store) as reader:
        check_prefix(reader, "v1")
        with pytest.raises(InputError, match="is relative"):
            check_prefix(reader, "videos/")
