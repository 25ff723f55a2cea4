"""Whatever reelvec's own parsers are given, they answer with a result or with their one error."""

import csv
import io
import json
import os
from contextlib import suppress

import av
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from reelvec import InputError
from reelvec.indexing.metadata import read_metadata
from reelvec.io.lists import read_labels
from reelvec.io.tables import split_rows, table_under_header
from reelvec.media import _truncation
from reelvec.media._gif import paint_gif
from reelvec.media.discovery import Shard
from support.make_media import draw

many = settings(max_examples=int(os.environ.get("REELVEC_FUZZ_EXAMPLES", "80")))


def joined(pieces, noise, empty):
    return st.lists(st.sampled_from(pieces) | noise, max_size=30).map(empty.join)


MARKS = [b"mdat", b"moov", b"\0\0\0\1", b"\0\0\0\x10", b"RIFF", b"\x18\x53\x80\x67", b"\xa3"]
MARKS += [b"\x1f\x43\xb6\x75", b"\x08filesize\0", b"\x7f\xf0", b"GIF89a", b"!", b",", b"OggS"]
MARKS += [_truncation._ASF_FILE_PROPERTIES, b"\0\0\1\xba", b"\0\0\1\xe0", b"G" + bytes(187)]
MARKS += [b"\xff", b"\xff" * 8, bytes(8)]
WORDS = [*',;\t|"\n\r\ufeff\0 #:-', "\r\n", "sep=;\n", "label", "name", "id", "path", "0", "1."]
TEXTS = joined([*WORDS, "a.mp4", "猫"], st.text(max_size=3), "")
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["a.mp4", "\ud800", "\udce9", "\0"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["path", "metadata"]), inner),
    max_leaves=5,
)
ROWS = st.lists(st.dictionaries(st.sampled_from(["path", "Path", "metadata", "x"]), VALUES))
FILES = (
    TEXTS.map(str.encode)
    | st.binary()
    | ROWS.map(lambda rows: "\n".join(map(json.dumps, rows)).encode())
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@many
@given(joined(MARKS, st.binary(max_size=4), b""))
@example(b"\x08filesize\0\x7f\xf0" + bytes(6))
def test_any_bytes_have_a_count_of_missing_bytes(folder, data):
    (folder / "video").write_bytes(data)
    with (folder / "video").open("rb") as file:
        for demuxer in _truncation._DECLARED_ENDS:
            assert _truncation.missing_bytes(file, demuxer) >= 0


@pytest.fixture(scope="module")
def gif_packets():
    pages = [Image.fromarray(draw(number, (24, 18), (25, 205, 40))) for number in range(3)]
    pages[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=pages[1:], duration=50)
    with av.open(io.BytesIO(file.getvalue())) as container:
        return [bytes(packet) for packet in container.demux() if packet.size]


@many
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 999), st.none() | st.integers(0, 255))))
def test_damaged_gif_packets_are_painted_or_left_to_ffmpeg(gif_packets, changes):
    packets = list(map(bytearray, gif_packets))
    for number, place, value in changes:
        place %= len(packets[number]) or 1
        packets[number][place : None if value is None else place + 1] = [value] if value else []
    with suppress(ValueError):
        pictures = list(paint_gif(list(map(memoryview, packets)), [0, 2], lambda: None))
        assert [picture.shape[2] for picture in pictures] == [4, 4]


@many
@given(TEXTS)
def test_a_tables_rows_are_as_wide_as_its_header(text):
    with suppress(ValueError, csv.Error):
        if table := table_under_header(
            split_rows(text), {"path": "path id", "label": "label name"}
        ):
            assert all(len(row) == len(table.header) for row in table.rows)
            assert all("path" in record for record in table.records())


def is_plain_refusal(error, path):
    """`reading` turns a slip in a parser into an `InputError` too, so look at the cause."""
    slips = IndexError | KeyError | TypeError | AttributeError
    return path.name in str(error) and not isinstance(error.__cause__, slips)


@many
@given(st.sampled_from(["a.txt", "a.csv", "a.json", "a.xlsx"]), FILES)
def test_any_file_gives_labels_or_a_cause(folder, name, data):
    (path := folder / name).write_bytes(data)
    try:
        labels = read_labels(path)
    except InputError as error:
        assert is_plain_refusal(error, path)
    else:
        assert labels and all(label == label.strip() != "" for label in labels)


@many
@given(st.sampled_from(["a.csv", "a.jsonl"]), st.sampled_from([b"", b"path,x\n"]), FILES)
@example("a.jsonl", b"", rb'{"path": "\ud800"}')
def test_any_file_gives_metadata_that_can_be_stored_or_a_cause(folder, name, header, data):
    (path := folder / name).write_bytes(header + data)
    try:
        metadata = read_metadata(path)
    except InputError as error:
        assert is_plain_refusal(error, path)
    else:
        for row, values in metadata.rows.items():
            json.dumps(values, allow_nan=False, ensure_ascii=False).encode()
            assert all(os.fsencode(own) for some in metadata.places(row, ["/a"]) for own in some)


@many
@given(joined([*"0123/ -", "٣"], st.text(max_size=1), "") | st.from_regex(r"\A\d{1,2}/\d{1,2}\Z"))
def test_any_text_is_a_shard_or_is_refused(text):
    with suppress(InputError):
        shard = Shard.parse(text)
        assert 0 <= shard.number < shard.count
