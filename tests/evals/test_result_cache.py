"""Damage to the file in which the suite keeps its small results."""

import random
from contextlib import closing

import pytest

from reelvec.io.cache import ResultCache

PAGE_BYTES = 4096
VALUES = {n: bytes([n]) * 900 if n % 2 else [n, "text" * n] for n in range(200)}


def put_all(folder, values):
    with closing(ResultCache(folder)) as cache:
        for key, value in values.items():
            cache.put(value, key)


def get_all(folder):
    with closing(ResultCache(folder)) as cache:
        values = {key: cache.get(key) for key in VALUES}
    return {key: value for key, value in values.items() if value is not None}


def flip_bits(data, generator):
    for _ in range(8):
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)


def zero_a_page(data, generator):
    start = PAGE_BYTES * generator.randrange(2, len(data) // PAGE_BYTES)
    data[start : start + PAGE_BYTES] = bytes(PAGE_BYTES)


def cut_short(data, generator):
    del data[len(data) - generator.randrange(100, len(data) // 4) :]


def garble_the_header(data, generator):
    inside_the_schema = data.index(b"CREATE") + generator.randrange(50)
    start = generator.choice([0, 16, 100, inside_the_schema])
    data[start : start + 2] = b"\xff\xfe"


@pytest.mark.parametrize(
    ("damage", "least_kept"),
    [(flip_bits, 100), (zero_a_page, 150), (cut_short, 100), (garble_the_header, 0)],
)
def test_a_damaged_cache_gives_nothing_wrong_and_mends(tmp_path, caplog, damage, least_kept):
    put_all(tmp_path, VALUES)
    [sound_file] = tmp_path.glob("*.sqlite")
    times_named = 0
    for seed in range(12):
        data = bytearray(sound_file.read_bytes())
        damage(data, random.Random(seed))
        folder = tmp_path / str(seed)
        folder.mkdir()
        damaged_file = folder / sound_file.name
        damaged_file.write_bytes(data)
        caplog.clear()

        kept = get_all(folder)
        assert kept.items() <= VALUES.items()
        assert len(kept) >= least_kept
        if f"{damaged_file} is damaged" in caplog.text:
            times_named += 1

        put_all(folder, {key: value for key, value in VALUES.items() if key not in kept})
        assert get_all(folder) == VALUES
    assert times_named >= 9
