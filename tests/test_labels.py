"""A label file as people write it gives its labels, or a message that names the cause."""

import os
from pathlib import Path

import openpyxl
import pytest

from reelvec import InputError
from reelvec.io.lists import read_labels

LABELS = ["Archery", "horse race", "Café"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Archery\nhorse race\nCafé"),
        ("a.txt", "\ufeff\r\n Archery \r\n\r\nhorse\u00a0race\r\nCafé\r\nArchery\r\n"),
        ("a.txt", "# My classes\nArchery\rhorse race\rCafé"),
        ("a.txt", "My classes:\n\nArchery\nhorse race\nCafé"),
        ("a.txt", "1 Archery\r\n2 horse race\r\n3 Café\r\n"),
        ("a.txt", "Sports\n\n0. Archery\n1. horse race\n2. Café"),
        ("a.txt", "#\n## Sports\n1. Archery\n4. horse race\n## Places\n1) Café"),
        ("a.csv", "label,name\n-1,Archery\n0.0,horse race\n1,Café"),
        ("a.csv", ",0\n0,Archery\n1,horse race\n2,Café"),
        ("a.txt", "- Archery\n- horse race\n- Café"),
        ("a.txt", "Archery, horse race, Café"),
        ("a.txt", "Labels\nArchery\nhorse race\nCafé"),
        ("a.txt", "```\nSports:\n  Ball:\n    Archery\n  horse race\nCafé\n```"),
        ("a.txt", "My classes:\n\nSports:\nArchery\nhorse race\nCafé"),
        ("a.txt", "Sports:\nArchery\nhorse race\nCafé\nOthers:"),
        ("a.csv", "label\nArchery\n#N/A\nhorse race\nNaN\nCafé\nSource: our logs"),
        ("a.txt", "Archery:\nhorse race:\nCafé:"),
        ("a.txt", "id\tlabel\n0\tArchery\n1\thorse race\n2\tCafé"),
        ("a.csv", "Our classes\n\nlabel\nArchery\nhorse race\nCafé"),
        ("a.csv", "```csv\n# Exported: today\n# By: me\nlabel\nArchery\nhorse race\nCafé\n```"),
        ("a.csv", "label,2024\nArchery,4\nhorse race,5\nNaN,\nCafé,6\nTotal,15\nSource: our logs"),
        ("a.csv", "| id | label |\n|---|---|\n| 0 | Archery |\n| 1 | horse race |\n| 2 | Café |"),
        ("a.csv", "Archery\nhorse race\nCafé"),
        ("a.csv", "0,Archery\n1,horse race\n2,Café"),
        ("a.csv", "label,name\n0,Archery\n1,horse race\n2,Café"),
        ("a.csv", 'id,name,note\n0,Archery,"a, b"\n1,"horse race",\n2,Café,'),
        (
            "A.CSV",
            "Our classes, 2026;;\n;;\nID;Class_Name;Note\n0;Archery;\n;;\n1;horse race\n2;Café",
        ),
        ("a.tsv", "label\tcount\nArchery\t4\nhorse race\t5\nCafé\t6"),
        ("a.json", '["Archery", "horse race", "Café"]'),
    ],
)
def test_labels_as_people_write_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        ["3 point shot", "100 m sprint"],
        ["1 person", "2 people", "3 people"],
        ["tench, Tinca tinca", "goldfish"],
        ["action", "class", "comedy"],
        ["class", "gym", "office"],
        ["bottle", "label", "cork"],
        ["2024"],
        ["price tag", "label", "barcode", "logo"],
        ["price tag", "barcode, label", "logo", "seal"],
        ["# of people", "total"],
        ["empty room", "1 person", "2 people", "3 or more people"],
        ["red car", "blue bus", "label", "dog"],
        ["#tbt", '12" pizza', "calzone"],
    ],
)
def test_labels_that_only_look_like_structure_are_kept(labels, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(labels))
    assert read_labels(tmp_path / "a.txt") == labels


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"\n \n", "no labels"),
        ("a.txt", "猫\n狗".encode("gbk"), "--encoding"),
        ("a.txt", "cat\ndog".encode("utf-16-le"), "--encoding"),
        ("a.txt", b"label\nbarcode\nlogo", "`label` at its top may be a heading or a label"),
        ("a.txt", b"cat:\ndog\nfish:", "`fish:` ends in a colon"),
        ("a.csv", b"team meeting\nclass\nparty", "`class` may be a heading under a title"),
        ("a.csv", b"label\ncat\ntench, Tinca tinca", "more cells than the header"),
        ("a.csv", b"id,label\n1,cat\n2,#REF!", "spreadsheet error #REF!"),
        ("a.csv", b"id,label\n", "no labels"),
        ("a.csv", b"id\n1\n2\n3", "no labels"),
        ("a.csv", b'label\n"cat\ndog\nfish', "never closed"),
        ("a.csv", b"cat,pet\nfox,wild", "several columns"),
        ("a.csv", b"id,label\n1,tench, Tinca tinca", "more cells than the header"),
        ("a.json", b'["cat",]', "not valid JSON"),
        ("a.json", b'{"cat": 0}', "list of strings"),
        pytest.param("a.json", b"[" * 100_000, "recursion", id="nested"),
    ],
)
def test_unclear_files_are_refused_with_the_cause(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_labels(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0,cat\n1,label\n2,dog", ["cat", "label", "dog"]),
        ("0,class\n1,gym", ["class", "gym"]),
        ("label\nlabel\nlogo", ["label", "logo"]),
        ("ID\npassport", ["ID", "passport"]),
        ("label,id\nnet,0\ntax,1\ntip,2\ntotal,3", ["net", "tax", "tip", "total"]),
    ],
)
def test_a_tables_labels_that_only_look_like_structure_are_kept(text, labels, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert read_labels(tmp_path / "a.csv") == labels


def test_labels_in_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Our classes"], [], ["ID", "Label"], *enumerate(LABELS)):
        book.active.append(row)
    book.create_sheet("empty")
    book.create_sheet("notes", 0).append(["Ask Ana before you change these"])
    book.save(tmp_path / "a.xlsx")
    assert read_labels(tmp_path / "a.xlsx") == LABELS


def test_labels_from_a_pipe():
    read_end, write_end = os.pipe()
    with open(write_end, "wb") as file:
        file.write("\n".join(LABELS).encode())
    with open(read_end, "rb"):
        assert read_labels(Path(f"/dev/fd/{read_end}")) == LABELS


def test_another_encoding_can_be_named(tmp_path):
    (tmp_path / "a.txt").write_bytes("猫\n狗".encode("gbk"))
    assert read_labels(tmp_path / "a.txt", "gbk") == ["猫", "狗"]
