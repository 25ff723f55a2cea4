"""Whatever reelvec's own parsers are given, they answer with a result or with their one error."""

import csv
import json
import os
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reelvec import InputError
from reelvec.indexing.metadata import read_metadata
from reelvec.io.lists import read_labels
from reelvec.io.tables import split_rows, table_under_header
from reelvec.media import containers
from reelvec.media.discovery import Shard

many_examples = settings(max_examples=int(os.environ.get("REELVEC_FUZZ_EXAMPLES", "80")))


def sequences_of(pieces, noise):
    """Return a strategy for a parser's own tokens in any order, with some noise among them."""
    return st.lists(st.sampled_from(pieces) | noise, max_size=30)


def json_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


CONTAINER_TOKENS = [
    *(b"mdat", b"moov", b"\0\0\0\1", b"\0\0\0\x10"),  # MP4
    *(b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa3"),  # Matroska
    *(b"\x08filesize\0", b"\x7f\xf0"),  # FLV
    *(b"GIF89a", b"!", b","),
    *(b"\0\0\1\xba", b"\0\0\1\xe0", b"G" + bytes(187)),  # MPEG streams
    *(b"RIFF", b"OggS", containers._ASF_FILE_PROPERTIES),
    *(b"\xff", b"\xff" * 8, bytes(8)),
]
CONTAINERS = sequences_of(CONTAINER_TOKENS, st.binary(max_size=4)).map(b"".join)

TABLE_TOKENS = [
    *',;\t|"\n\r\ufeff\0 #:-',
    *("\r\n", "sep=;\n", "label", "name", "id", "path", "0", "1.", "a.mp4", "猫"),
]
TABLE_TEXTS = sequences_of(TABLE_TOKENS, st.text(max_size=3)).map("".join)
JSON_VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["a.mp4", "\ud800", "\udce9", "\0"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["path", "metadata"]), inner),
    max_leaves=5,
)
JSON_ROWS = st.dictionaries(st.sampled_from(["path", "Path", "metadata", "x"]), JSON_VALUES)
LIST_FILES = TABLE_TEXTS.map(str.encode) | st.binary() | st.lists(JSON_ROWS).map(json_lines)

ODD_SHARDS = sequences_of([*"0123/ -", "٣"], st.text(max_size=1)).map("".join)
SHARDS = ODD_SHARDS | st.from_regex(r"\A\d{1,2}/\d{1,2}\Z")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def assert_plain_refusal(error, path):
    """Check the cause too, since a slip in a parser also comes out as an `InputError`."""
    assert path.name in str(error)
    assert not isinstance(error.__cause__, IndexError | KeyError | TypeError | AttributeError)


@many_examples
@given(CONTAINERS)
@example(b"\x08filesize\0\x7f\xf0" + bytes(6))
def test_any_bytes_have_a_count_of_missing_bytes(folder, data):
    path = folder / "video"
    path.write_bytes(data)
    with path.open("rb") as file:
        for container in containers._STATED_ENDS:
            assert containers._missing_bytes(file, container) >= 0


@many_examples
@given(TABLE_TEXTS)
def test_a_tables_rows_are_as_wide_as_its_header(text):
    with suppress(ValueError, csv.Error):
        table = table_under_header(split_rows(text), {"path": "path id", "label": "label name"})
        if table:
            assert all(len(row) == len(table.header) for row in table.rows)
            assert all("path" in record for record in table.records())


@many_examples
@given(st.sampled_from(["a.txt", "a.csv", "a.json", "a.xlsx"]), LIST_FILES)
def test_any_file_gives_labels_or_a_cause(folder, name, data):
    path = folder / name
    path.write_bytes(data)
    try:
        labels = read_labels(path)
    except InputError as error:
        assert_plain_refusal(error, path)
        return
    assert labels
    assert "" not in labels
    assert all(label == label.strip() for label in labels)


@many_examples
@given(st.sampled_from(["a.csv", "a.jsonl"]), st.sampled_from([b"", b"path,x\n"]), LIST_FILES)
@example("a.jsonl", b"", rb'{"path": "\ud800"}')
def test_any_file_gives_metadata_that_can_be_stored_or_a_cause(folder, name, header, data):
    path = folder / name
    path.write_bytes(header + data)
    try:
        metadata = read_metadata(path)
    except InputError as error:
        assert_plain_refusal(error, path)
        return
    for named_path, values in metadata.rows.items():
        assert json.dumps(values, allow_nan=False, ensure_ascii=False).encode()
        for candidates in metadata.possible_paths(named_path, ["/a"]):
            assert all(os.fsencode(candidate) for candidate in candidates)


@many_examples
@given(SHARDS)
def test_any_text_is_a_shard_or_is_refused(text):
    with suppress(InputError):
        shard = Shard.parse(text)
        assert 0 <= shard.number < shard.count
