"""Excel workbooks: typed cells, the choice of a sheet, and memory limits."""

import io
import zipfile

import pytest

from stream.errors import UserError
from tests.sources.files.sample_table import CLEAN_CSV, HEADER, ROWS, encode_xlsx

TABLE = [HEADER, *ROWS]
WORKBOOKS = {
    "offset": lambda: encode_xlsx({"Data": [["Chillers"], [], *TABLE]}, 3, 2),
    "notes sheet": lambda: encode_xlsx({"Notes": [["Site", 7]], "Empty": [], "Data": TABLE}),
    "date and time": lambda: encode_xlsx(
        {"Data": [["date", *HEADER], *([t.date(), t.time(), *rest] for t, *rest in ROWS)]}
    ),
    "text cells": lambda: encode_xlsx(
        {"Data": [HEADER, *([str(cell).replace(".", ",") for cell in row] for row in ROWS)]}
    ),
}


def replace_in_workbook(workbook, old, new):
    output = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(workbook)) as source,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(old, new))
    return output.getvalue()


@pytest.mark.parametrize("name", WORKBOOKS)
def test_workbook_matches_clean_csv(name, read_content, assert_tables_equal):
    assert_tables_equal(read_content(WORKBOOKS[name]()), read_content(CLEAN_CSV))


def test_typed_numbers_are_not_ambiguous(read_content):
    rows = [[row[0], 7, (1.009, 992)[index % 2], "2,5"] for index, row in enumerate(ROWS[::2])]
    table = read_content(encode_xlsx({"Data": [["time", "device", "x", "y"], *rows]}))
    assert (table.devices, table.values[:2].tolist()) == (["7"], [[1.009, 2.5], [992, 2.5]])


def test_several_sheets_with_readings_require_a_setting(read_content):
    workbook = encode_xlsx({"2023": TABLE[:21], "2024": TABLE})
    with pytest.raises(UserError, match=r"'2023', '2024'.*file\.sheet"):
        read_content(workbook)
    assert len(read_content(workbook, "file.sheet=2023")) == 20


def test_line_numbers_are_sheet_rows(read_content):
    table = read_content(encode_xlsx({"Data": [*TABLE, ["Total", "", 1, 2, 3]]}, first_row=4))
    assert "first line 126" in table.summary["notes"][-1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'r="E121"', b'r="XFD1048576"', "memory limit"),
        (b"<sheetData>", b"<sheetData>" + b" " * 30_000_000, "500 times"),
        (b"<sheetData>", b"<sheetData><row><c r='?'", "corrupt"),
    ],
    ids=["distant cell", "padding", "invalid XML"],
)
def test_invalid_workbook_is_rejected(old, new, cause, read_content):
    with pytest.raises(UserError, match=cause):
        read_content(replace_in_workbook(encode_xlsx({"Data": TABLE}), old, new))
