"""Filters on numbers, dates, booleans and facts agree with a plain model, in any store."""

import operator
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest

from reelvec import InputError
from reelvec.media.facts import MediaFacts
from reelvec.media.files import Stamp
from reelvec.media.sampling import Window
from reelvec.store.clauses import SIGNS
from reelvec.store.filters import Filter, FittedFilter, parse_where
from reelvec.store.quantities import quantity_code
from reelvec.store.reader import snapshot
from reelvec.store.writer import open_writer
from support.stores import downgrade_to_format_4, execute

ITEMS = 60
START = datetime(2024, 3, 1, tzinfo=UTC)
ORDERS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
# The values that the model compares, for each key. `width` is a fact and some items' own key.
VALUES = {
    "views": [-(2**70) - 1, -(2**70), -10, -1.5, -1, 0, 0.1, 9, 100, 2**53, 2**53 + 1, 2**64 + 1],
    "posted": [START + timedelta(hours=hours) for hours in (-24, -0.5, 0, 12, 23.5, 24)],
    "public": [False, True],
    "width": [90, 640, 1920],
    "duration": [0, 0.5, 10],
    "taken": [START + timedelta(hours=hours) for hours in (-1, 0, 23, 24)],
}
DAYS = [date(2024, 2, 29), date(2024, 3, 1), date(2024, 3, 2)]


def spelt(value, rng):
    """Return a value as a program or a table might give it."""
    if isinstance(value, bool):
        return rng.choice([value, str(value), str(value).upper()])
    if isinstance(value, datetime):
        elsewhere = value.astimezone(timezone(timedelta(hours=-5)))
        return rng.choice([str(value), elsewhere.isoformat(), f"{value:%Y-%m-%dT%H:%M}"])
    return rng.choice([value, str(value)])


def put_file(writer, number, facts, metadata):
    digest = number.to_bytes(32)
    writer.add_frames(digest, "{}", "test", [0], np.ones((1, 4)))
    sampling = writer.add_sampling(digest, "{}", 1, [Window(0, 1, (0,))])
    writer.put_item(f"/{number}", Stamp(1, 1), digest, sampling)
    writer.put_facts(digest, facts)
    writer.put_metadata(f"/{number}", {"views": 12345, "posted": "1999-01-01"})  # is replaced
    writer.put_metadata(f"/{number}", metadata)


@pytest.fixture
def library(tmp_path, engine):
    """A store, and each of its items' values by key. Item n has the sampling n + 1."""
    rng = random.Random(0)
    model = []
    with open_writer(tmp_path / "typed") as writer, writer.transaction():
        writer.adopt(engine.card, 1)
        for number in range(ITEMS):
            own = {
                key: rng.sample(VALUES[key], rng.choice([1, 1, 2]))
                for key in ("views", "posted", "public", "width")
                if rng.random() < 0.7
            }
            width, seconds = rng.choice(VALUES["width"]), rng.choice(VALUES["duration"])
            taken = rng.sample(VALUES["taken"], rng.choice([0, 1, 1]))
            taken_us = round(taken[0].timestamp() * 1e6) if taken else None
            facts = MediaFacts("video", taken_us, round(seconds * 1e6), width, 1)
            metadata = {key: [spelt(one, rng) for one in values] for key, values in own.items()}
            put_file(writer, number, facts, {"views": "many"} | metadata)
            model.append({"width": [width], "duration": [seconds], "taken": taken} | own)
    return tmp_path / "typed", model


def draw_filter(rng, keys):
    def draw(key):
        return rng.choice(VALUES[key] + (DAYS if key in ("posted", "taken") else []))

    return {
        key: {
            name: [draw(key) for _ in range(1 if name in ORDERS else rng.randint(1, 3))]
            for name in rng.sample(list(SIGNS), rng.randint(1, 2))
        }
        for key in rng.sample(keys, rng.randint(1, 2))
    }


def passes(item, where):
    def holds(compare, value, given):
        return compare(value.date() if type(given) is date else value, given)

    for key, tests in where.items():
        values = item.get(key, [])
        for name in tests.keys() & {"eq", "ne"}:
            has = any(holds(operator.eq, value, one) for value in values for one in tests[name])
            if has != (name == "eq"):
                return False
        bounds = [(ORDERS[name], tests[name][0]) for name in tests.keys() & ORDERS.keys()]
        inside = [v for v in values if all(holds(compare, v, one) for compare, one in bounds)]
        if bounds and not inside:
            return False
    return True


def check_against_model(store, model, keys, seed):
    rng = random.Random(seed)
    with snapshot(store) as reader:
        for _ in range(120):
            where = draw_filter(rng, keys)
            expected = [number for number, item in enumerate(model) if passes(item, where)]
            paths = [f"/{number}" for number in expected]
            texts = [
                f"{key} {SIGNS[name]} {value}"
                for key, tests in where.items()
                for name, values in tests.items()
                for value in values
            ]
            for given in (where, parse_where(texts)):
                fitted = FittedFilter(reader, Filter.make(None, given))
                assert sorted(set(fitted.samplings() - 1)) == expected, given
                assert [item.path for item in fitted.items(0, ITEMS)] == paths, given
                assert [one.path for one in fitted.windows(list(range(1, ITEMS + 1)))] == paths


def test_filters_agree_with_a_plain_model(library):
    check_against_model(*library, list(VALUES), seed=1)


@pytest.mark.parametrize("version", [4, 5])
def test_an_earlier_store_is_filtered_before_and_after_its_upgrade(library, version):
    store, model = library
    if version == 4:
        downgrade_to_format_4(store)
    else:
        for (index,) in execute(store, "SELECT name FROM sqlite_master WHERE name GLOB 'facts_*'"):
            execute(store, f"DROP INDEX {index}")
        execute(store, "DELETE FROM quantities")
        execute(store, "DELETE FROM facts")
    keys = ["views", "posted", "public"]
    check_against_model(store, model, keys, seed=2)
    with snapshot(store) as reader, pytest.raises(InputError, match="run `reelvec index`"):
        FittedFilter(reader, Filter.make(None, {"kind": "video"}))
    with open_writer(store):
        assert execute(store, "SELECT 1 FROM quantities")
    check_against_model(store, model, keys, seed=3)


def test_a_quantity_that_is_out_of_date_lets_no_item_through(library):
    store, _ = library
    execute(store, "UPDATE OR REPLACE tags SET value = '0' WHERE key = 'views'")
    with snapshot(store) as reader:
        fitted = FittedFilter(reader, Filter.make(None, {"views": {"gt": 0}}))
        assert fitted.items(0, ITEMS) == fitted.windows(list(range(ITEMS))) == []


def test_codes_sort_as_their_numbers_do():
    rng = random.Random(0)
    texts = [
        f"{rng.randint(-150, 150)}e{rng.choice([-999, -2, -1, 0, 1, 999])}" for _ in range(999)
    ]
    assert sorted(texts, key=quantity_code) == sorted(texts, key=Decimal)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"views": {"gte": "many"}}, "'views>=many' needs a number, a boolean or a date"),
        ({"views": {"lt": float("nan")}}, "needs a number"),
        ({"views": {"lt": 10**5000}}, "too large"),
        ({"posted": {"lt": "2024-02-30"}}, "needs a number, a boolean or a date"),
        ({"views": {"gt": 1, "lt": "2024-03-01"}}, "needs a number, as the key's other bound is"),
        ({"taken": {"gte": 2024}}, "finds no number under that key"),
        ({"taken": "last summer"}, "'taken' is a date"),
        ({"kind": "videos"}, "'kind' is video or photo"),
        ({"vievs": {"ne": 1}}, "key 'vievs'.*files also have taken"),
    ],
)
def test_a_filter_that_makes_no_sense_is_an_error(library, where, message):
    with snapshot(library[0]) as reader, pytest.raises(InputError, match=message):
        FittedFilter(reader, Filter.make(None, where))
