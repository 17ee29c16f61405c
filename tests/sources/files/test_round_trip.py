"""A known table in a random layout and dialect is read back exactly, or rejected with the cause."""

import gzip
import json
import random
import re
from datetime import timedelta

import numpy as np
import pytest

from stream.errors import UserError
from tests.sources.files.sample_table import START, START_MS, encode_xlsx, format_csv

CHANNELS = ["flow", "rpm", "temp °C"]
STEP_HOURS = 3
TIME_FORMATS = [
    "%F %T", "%FT%TZ", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M",
    "%Y%m%d%H%M%S",
]  # fmt: skip
#: The thousands separator and the decimal mark.
NUMBER_FORMATS = [("", "."), ("", ","), (",", "."), (".", ","), ("'", "."), (" ", ",")]
AMBIGUITY_ERROR = r"file\.decimal|day and month are ambiguous"


def generate_readings(rng):
    """Return values by (key, hour, channel), and the names of the key's columns."""
    key_names, keys = rng.choice(
        [
            ([], [()]),
            (["device"], [("Kühler 1",), ("p2",)]),
            (["site", "machine"], [("A", "m1"), ("A", "m2"), ("B", "m1")]),
        ]
    )
    scales = {name: (rng.choice([1, 50, 1000, 1e6]), rng.randrange(4)) for name in CHANNELS}
    readings = {
        (key, hour, name): round(rng.gauss(scale, scale / 5), digit_count)
        for hour in range(0, rng.choice([24, 72]), STEP_HOURS)
        for key in keys
        for name, (scale, digit_count) in scales.items()
        if rng.random() > 0.03
    }
    return readings, key_names


def arrange_table(rng, readings, key_names):
    """Return a wide or long table as a list of records, in any order."""
    is_long = rng.random() < 0.4
    time_name = rng.choice(["time", "Timestamp", "Date Time (UTC)"])
    records = {}
    for (key, hour, name), value in readings.items():
        record = records.setdefault((key, hour, is_long and name), {})
        record |= {time_name: START + timedelta(hours=hour), "remark": "as found"}
        record |= dict(zip(key_names, key, strict=True))
        record |= {"tag": name, "value": value} if is_long else {name: value}
    records = list(records.values())
    return rng.choice([records, records[::-1], rng.sample(records, len(records))])


def list_rows(rng, records):
    """Return a header with shuffled columns, and the rows."""
    names = list(dict.fromkeys(name for record in records for name in record))
    header = rng.sample(names, len(names))
    return header, [[record.get(name, "") for name in header] for record in records]


def encode_csv(rng, records):
    time_format, (thousands, decimal) = rng.choice(TIME_FORMATS), rng.choice(NUMBER_FORMATS)
    marks = str.maketrans({",": thousands, ".": decimal})
    dialect = {
        "delimiter": rng.choice(",;\t|"),
        "quoting": rng.randrange(2),
        "lineterminator": rng.choice(["\n", "\r\n", "\n\n"]),
        "format_time": lambda time: time.strftime(time_format),
        "format_number": lambda number: f"{number:,}".removesuffix(".0").translate(marks),
    }
    text = rng.choice(["", "Plant export\n\n"])
    middle = len(records) // 2
    for part in rng.choice([[records], [records[:middle], records[middle:]]]):
        header, rows = list_rows(rng, part)
        text += format_csv(rows, header, **dialect)
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def encode_file(rng, records):
    file_format = rng.choices(["csv", "gzip", "json lines", "xlsx"], [12, 2, 2, 1])[0]
    if file_format == "xlsx":
        header, rows = list_rows(rng, records)
        return encode_xlsx({"Data": [header, *rows]}, rng.randrange(3), rng.randrange(3))
    if file_format == "json lines":
        return "\n".join(json.dumps(record, default=str) for record in records)
    return (gzip.compress if file_format == "gzip" else bytes)(encode_csv(rng, records))


def check_round_trip(seed, read_content):
    """Return whether the file of `seed` was read. Fail if it was misread."""
    rng = random.Random(seed)
    readings, key_names = generate_readings(rng)
    try:
        table = read_content(encode_file(rng, arrange_table(rng, readings, key_names)))
    except UserError as error:
        message = str(error)
    else:
        actual = {
            (
                tuple(sorted(table.devices[table.device[row]].split("/"))),
                (table.time[row] - START_MS) / 3_600_000,
                table.config.channel_names[column],
            ): table.values[row, column]
            for row, column in np.argwhere(~np.isnan(table.values))
        }
        expected = {
            (tuple(sorted(key or ["device"])), *rest): value
            for (key, *rest), value in readings.items()
        }
        assert actual == expected, f"seed {seed}"
        return True
    assert re.search(AMBIGUITY_ERROR, message), f"seed {seed}: {message}"
    return False


@pytest.mark.parametrize("first_seed", [0, 40, 80])
def test_random_layout_and_dialect_is_never_misread(first_seed, read_content):
    results = [check_round_trip(seed, read_content) for seed in range(first_seed, first_seed + 40)]
    assert np.mean(results) > 0.6
