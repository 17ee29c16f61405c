"""Hourly readings of two simulated chillers, and serializers for them."""

import csv
import io
import json
import math
from datetime import UTC, datetime, timedelta

import xlsxwriter

START = datetime(2024, 3, 11)
START_MS = int(START.replace(tzinfo=UTC).timestamp()) * 1000
HEADER = ["time", "device", "flow", "rpm", "temp °C"]
ROWS = [
    [
        START + timedelta(hours=hour),
        device,
        round(1200 + 300 * math.cos(hour + len(device)), 1),
        1480 + hour * 7 % 13,
        round(10 * math.sin(hour + len(device)), 2),
    ]
    for hour in range(60)
    for device in ("Kühler 1", "p2")
]


def format_csv(rows=ROWS, header=HEADER, format_time=str, format_number=str, **dialect):
    def format_cell(cell):
        if isinstance(cell, datetime):
            return format_time(cell)
        return format_number(cell) if isinstance(cell, int | float) else cell

    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerows([header, *([format_cell(cell) for cell in row] for row in rows)])
    return text.getvalue()


def format_json_lines(rows=ROWS):
    lines = (json.dumps(dict(zip(HEADER, row, strict=True)), default=str) for row in rows)
    return "\n".join(lines) + "\n"


def format_series_csv(**columns):
    """Return a CSV of one device, with one line per minute."""
    lines = zip(*columns.values(), strict=True)
    rows = [[START + timedelta(minutes=index), *line] for index, line in enumerate(lines)]
    return format_csv(rows, ["time", *columns])


CLEAN_CSV = format_csv()


def encode_xlsx(sheets, first_row=0, first_column=0):
    """Return a workbook with a sheet for each list of rows in `sheets`."""
    data = io.BytesIO()
    options = {"in_memory": True, "default_date_format": "dd/mm/yyyy hh:mm"}
    with xlsxwriter.Workbook(data, options) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows, first_row):
                sheet.write_row(index, first_column, row)
    return data.getvalue()
