"""Tables survive the ways in which people and programs save them."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tffas.core import sheets
from tffas.core.errors import UserError
from tffas.core.sheets import load_table, read_sheet, write_sheet, write_table

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
awkward = st.text("ab0.,;|\t\"' \né测=-", max_size=6) | st.sampled_from(
    ["NA", "007", "True", "1e5"]
)
CLEAN = "path,label\nJosé/a.jpg,live\nMüller/b.jpg,print\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("sheets") / "table.csv"


def read(path, data):
    path.write_bytes(data)
    return read_sheet(path, ["path", "label"], ["subject"])


@seeded
@given(st.lists(st.tuples(awkward, awkward, st.booleans(), st.integers(0, 99)), min_size=1))
def test_our_tables_come_back_unchanged(path, rows):
    table = pd.DataFrame(rows, columns=["subject", "anything", "trains", "frame"])
    write_table(table, path)
    pd.testing.assert_frame_equal(load_table(path), table)


def test_a_table_without_rows_keeps_its_columns(path):
    write_table(pd.DataFrame(columns=["sample", "few_shot", "seed"]), path)
    table = load_table(path)
    assert (list(table), len(table)) == (["sample", "few_shot", "seed"], 0)


@seeded
@given(st.lists(awkward, min_size=1), st.sampled_from(",;\t|"))
def test_any_cell_survives_any_separator(path, cells, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["path", "label"], *([c, "x"] for c in cells)])
    assert list(read(path, text.getvalue().encode()).path) == [cell.strip() for cell in cells]


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "cp1252"]),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", ",,\r\n,,,\r\n").encode(),
        CLEAN.replace(",", " , ").encode(),
        CLEAN.replace("path,label", " PATH ,Label*").encode(),
        CLEAN.replace("live\n", "live\npath,label\n").encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ('The 5" screen, path and label\n\n' + CLEAN).encode(),
    ],
)
def test_saved_forms_read_like_the_clean_one(path, data):
    expected = {"path": ["José/a.jpg", "Müller/b.jpg"], "label": ["live", "print"]}
    assert read(path, data).to_dict("list") == expected


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("测试", "utf-8"), ("лицо", "utf-8"), ("محمد", "utf-8"), ("Søren", "cp1252"), ("ñ", "cp1252")],
)
def test_repeated_names_are_not_taken_for_another_encoding(path, name, encoding):
    text = "path,label\n" + f"{name}/1.jpg,live\n" * 50
    assert set(read(path, text.encode(encoding)).path) == {f"{name}/1.jpg"}


def test_rows_are_indexed_by_their_line_in_the_file(path):
    sheet = read(path, b'Title\n\npath,label\n"two\nlines",live\n\nshort\n')
    assert sheet.label.to_dict() == {4: "live", 7: ""}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no header"),
        (b"path,label,Label\na,b,c", "two columns are called 'label'"),
        (bytes(range(256)) * 8, "save it as CSV"),
    ],
)
def test_unreadable_tables_name_the_cause(path, data, message):
    with pytest.raises(UserError, match=message):
        read(path, data)


def test_a_table_over_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_SHEET_MB", 1)
    with pytest.raises(UserError, match="limit of 1 MB"):
        read(path, CLEAN.encode() * 30_000)


@seeded
@given(awkward)
def test_no_text_becomes_a_formula(path, text):
    write_sheet(pd.DataFrame({"=name": [text]}), path)
    [heading], [cell] = csv.reader(io.StringIO(path.read_text("utf-8")))
    assert heading == "'=name"
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(("=", "-"))
