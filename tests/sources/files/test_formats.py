"""Every serialization of one table gives the same readings, or an error with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from stream.config import Config
from stream.errors import UserError
from stream.sources.files import raw_table
from stream.sources.files.reader import read_table
from tests.sources.files.sample_table import (
    CLEAN_CSV,
    HEADER,
    ROWS,
    START_MS,
    format_csv,
    format_json_lines,
    format_series_csv,
)

FRAME = pl.DataFrame(ROWS, HEADER, orient="row")
HEADER_LINE, DATA_LINES = CLEAN_CSV.split("\n", 1)
LONG_ROWS = [
    [t, d, name, value]
    for t, d, *values in ROWS
    for name, value in zip(HEADER[2:], values, strict=True)
]


def make_zip_archive(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, CLEAN_CSV)
    return data.getvalue()


def encode_parquet(frame):
    frame.write_parquet(data := io.BytesIO())
    return data.getvalue()


def format_german_number(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


FILE_VARIANTS = {
    "semicolons": format_csv(delimiter=";"),
    "tabs": format_csv(delimiter="\t"),
    "pipes": format_csv(delimiter="|"),
    "decimal commas": format_csv(delimiter=";", format_number=lambda n: str(n).replace(".", ",")),
    "quoted decimal commas": format_csv(format_number=lambda n: str(n).replace(".", ",")),
    "thousands points": format_csv(delimiter=";", format_number=format_german_number),
    "thousands commas": format_csv(format_number="{:,}".format),
    "thousands spaces": format_csv(
        delimiter=";", format_number=lambda n: format_german_number(n).replace(".", "\u202f")
    ),
    "exponents": format_csv(format_number="{:.6E}".format),
    "padded": format_csv(format_number="{:>9} ".format),
    "minus signs": format_csv(format_number=lambda n: str(n).replace("-", "\u2212")),
    "brackets": format_csv(format_number=lambda n: f"({-n})" if n < 0 else n),
    "with units": format_csv(format_number="{} kW".format),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "quoted after spaces": format_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": format_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN_CSV).encode("utf-16-be"),
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "no-break space": CLEAN_CSV.replace("Kühler 1", "Kühler\u00a01", 1),
    "crlf": format_csv(lineterminator="\r\n"),
    "cr": format_csv(lineterminator="\r"),
    "title": "Chillers, March 2024\n\n" + CLEAN_CSV,
    "title in cells": "Chillers,,,,\n,,,,\n" + CLEAN_CSV,
    "export metadata": "sep=,\nExported,2024-04-01\nSerial,1234\nOperator,none\n" + CLEAN_CSV,
    "inches": format_csv([[*row, "2@ pipe"] for row in ROWS], [*HEADER, "note"]).replace("@", '"'),
    "group names": "Key,,Readings,,\n" + CLEAN_CSV,
    "units row": f"{HEADER_LINE}\nTS,id,l/h,1/min,°C\n{DATA_LINES}",
    "totals": CLEAN_CSV + "Total,,1,2,3\nMean,,1,2,3\n",
    "empty rows and columns": CLEAN_CSV.replace("\n", ",,\n\n  \n,,,,\n"),
    "two exports joined": format_csv(ROWS[:50]) + format_csv(ROWS[50:]),
    "capitals": f"{HEADER_LINE.upper()}\n{DATA_LINES}",
    "unnamed index": format_csv([[index, *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
    "backwards": format_csv(ROWS[::-1]),
    "shuffled": format_csv(random.Random(0).sample(ROWS, len(ROWS))),
    "long format": format_csv(LONG_ROWS, ["time", "device", "tag", "value"]),
    "long format, shuffled": format_csv(
        random.Random(0).sample(LONG_ROWS, len(LONG_ROWS)), ["ts", "host", "what", "v"]
    ),
    "json lines": format_json_lines(),
    "json array": json.dumps(
        [json.loads(line) for line in format_json_lines().splitlines()], indent=1
    ),
    "parquet": encode_parquet(FRAME),
    "parquet with a zone": encode_parquet(
        FRAME.with_columns(pl.col("time").dt.convert_time_zone("Asia/Tokyo"))
    ),
    "parquet, date and time": encode_parquet(
        FRAME.with_columns(date=pl.col("time").dt.date(), time=pl.col("time").dt.time())
    ),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "bzip2": bz2.compress(format_json_lines().encode()),
    "xz": lzma.compress(CLEAN_CSV.encode("utf-16")),
    "zstd": zstandard.compress(CLEAN_CSV[:900].encode())
    + zstandard.compress(CLEAN_CSV[900:].encode()),
    "zip": make_zip_archive("chillers.csv", "__MACOSX/._chillers.csv"),
}


def test_reads_clean_csv(read_content):
    table = read_content(CLEAN_CSV)
    assert table.devices == ["Kühler 1", "p2"]
    assert table.config.channel_names == HEADER[2:]
    assert table.config.step == 3_600_000
    assert table.time.tolist() == [START_MS + 3_600_000 * (index // 2) for index in range(120)]
    assert table.values.tolist() == [row[2:] for row in ROWS]
    assert len(table[:10].to_readings()) == 30
    assert (table.summary["lines"], table.summary["notes"]) == (120, [])


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_variant_matches_clean_csv(variant, read_content, assert_tables_equal):
    table = read_content(FILE_VARIANTS[variant])
    assert_tables_equal(table, read_content(CLEAN_CSV))
    summary = json.loads(json.dumps(table.summary))
    assert summary["lines"] == summary["used"] + sum(summary["dropped"].values())


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.lazy(),
        pd.DataFrame(ROWS, columns=HEADER),
        pd.DataFrame(ROWS, columns=HEADER).convert_dtypes().set_index(["time", "device"]),
        pd.DataFrame(ROWS, columns=HEADER).set_index("time").rename_axis(None).tz_localize("UTC"),
        pd.DataFrame(ROWS, columns=HEADER).astype({"device": "category"}),
    ],
)
def test_data_frame_matches_clean_csv(frame, read_content, assert_tables_equal):
    assert_tables_equal(read_table(frame, Config()), read_content(CLEAN_CSV))


def test_explicit_encoding_separator_and_header_line(read_content, assert_tables_equal):
    text = ("time:a:b:c:d\n" + format_csv(delimiter=":")).replace("Kühler 1", "Щит")
    table = read_content(
        text.encode("cp1251"), "file.encoding=cp1251", "file.separator=':'", "file.header_line=2"
    )
    assert table.devices == ["p2", "Щит"]
    assert table.config.channel_names == HEADER[2:]


def test_json_fields_may_be_nested_and_of_mixed_types(read_content):
    values = ["1.5", '"2.5"', "true", '"n/a"', "NaN", "null"]
    lines = [
        f'{{"ts": {START_MS + index}, "a": {{"b": {v}}}, "c": {index % 2}}}'
        for index, v in enumerate(values)
    ]
    table = read_content("\n".join(lines))
    assert table.config.channel_names == ["a.b", "c"]
    np.testing.assert_array_equal(table.values[:, 0], [1.5, 2.5, 1, np.nan, np.nan, np.nan])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER_LINE + "\n", "only one line"),
        ("time,a,time,b\n2024-01-01,1,2024-01-05,2\n", "several columns 'time'"),
        (
            "".join(f'{{"ts":{index},"k{max(index, 3000)}":1}}\n' for index in range(20_000)),
            "limit of 16 cells per byte",
        ),
        (DATA_LINES, "no header"),
        (
            format_csv(format_number=lambda n: "@" + str(n).replace(".", "@"))
            .replace(",@", ",")
            .replace("@", ","),
            "line 2 has more fields",
        ),
        (CLEAN_CSV.replace("p2", '"p2', 1), "line 3 has an unmatched quote"),
        (
            CLEAN_CSV + format_csv(header=[*HEADER[:2], *HEADER[:1:-1]]),
            "different values on 120 lines, first line 123",
        ),
        ('time,rpm\n2024-01-01,"1,480"\n2024-01-02,"1,490"\n', "'1,480' .* line 2 .*file.decimal"),
        (format_json_lines() + '{"time": "20', "line 121 is not one JSON object"),
        ("// chillers\n" + format_json_lines(), "line 1 is not one JSON object"),
        ('{"a":' * 100 + "1" + "}" * 100, "nested"),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "line 1|nested"),
        (gzip.compress(CLEAN_CSV.encode())[:-30], "truncated"),
        (zstandard.compress(CLEAN_CSV.encode() * 99)[:-9], "truncated"),
        (encode_parquet(FRAME)[:-30], "Parquet file is corrupt or truncated"),
        (make_zip_archive("a.csv", "b.csv"), "contains 2 files"),
        (make_zip_archive("[Content_Types].xml"), "spreadsheet"),
        (CLEAN_CSV.encode("utf-16-le"), "file.encoding"),
        (bytes(range(255, 0, -1)), "not text"),
        (CLEAN_CSV.replace("p2", "p" * 300), "limit of 256"),
        ("time" + ",a" * 6000 + "\n2024-01-01" + ",1" * 6000, "limit of 5,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_file_raises_error_with_cause(content, cause, read_content):
    with pytest.raises(UserError, match=cause):
        read_content(content)


def test_decimal_setting_resolves_ambiguous_numbers(read_content):
    text = 'time,rpm\n2024-01-01,"1,480"\n2024-01-02,"1,490"\n'
    assert read_content(text, 'file.decimal=","').values[0, 0] == 1.48
    assert read_content(text, "file.decimal=.").values[0, 0] == 1480


@pytest.mark.parametrize("header_template", ["Logger Pro, version two\nwhen,{}", ",{}", "time,{}"])
@pytest.mark.parametrize("name", ["flow", "*.x", "温度"])
def test_detects_header_of_two_column_file(header_template, name, read_content):
    table = read_content(header_template.format(name) + "\n2024-01-01,1.5\n2024-01-02,2.5\n")
    assert (table.config.channel_names, len(table)) == ([name], 2)


def test_single_comma_does_not_imply_thousands_separators(read_content):
    table = read_content(format_series_csv(x=["12,5"] + ["12.345"] * 200))
    assert table.values[:2, 0].tolist() == [12.5, 12.345]
    with pytest.raises(UserError, match=r"file\.decimal"):
        read_content(format_series_csv(x=["12,5"] + ["12.345"] * 9, y=[0.5] * 10))


def test_raw_table_apply_to_decompressed_content(read_content, monkeypatch):
    monkeypatch.setattr(raw_table, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(UserError, match="exceeds the limit"):
        read_content(gzip.compress(b"0" * 2**24))
    monkeypatch.setattr(raw_table, "MAX_CELLS", 500)
    for content in (CLEAN_CSV, format_json_lines(), encode_parquet(FRAME)):
        with pytest.raises(UserError, match="limit of 500 cells"):
            read_content(content)


@given(
    st.sampled_from(sorted(FILE_VARIANTS)),
    st.integers(0, 400),
    st.integers(0, 30),
    st.binary(max_size=8),
)
def test_corrupt_files_do_not_crash_the_reader(read_content, variant, start, length, patch):
    content = (
        FILE_VARIANTS[variant].encode()
        if isinstance(FILE_VARIANTS[variant], str)
        else FILE_VARIANTS[variant]
    )
    try:
        table = read_content(content[:start] + patch + content[start + length :])
    except UserError as error:
        assert "Cannot read" in str(error)
    else:
        assert np.all(np.diff(table.time) >= 0)


def test_reads_space_aligned_columns(read_content):
    text = " time          x    y\n 1710115200  1.5   20\n 1710115260 12.5    3 \n"
    assert read_content(text, 'file.separator=" "').values.tolist() == [[1.5, 20], [12.5, 3]]


def test_single_column_file_is_rejected(read_content):
    with pytest.raises(UserError, match="only one column"):
        read_content("temp\n1.5\n2.5\n")
