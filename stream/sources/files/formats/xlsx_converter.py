"""The child process of `xlsx`. It imports nothing from the package, so that it starts quickly.

Arguments: a memory limit in bytes, and the decimal mark. Input: a workbook. Output: a line of JSON
with the size of each non-empty sheet, then those sheets as tab-separated text.
"""

import csv
import io
import json
import resource
import sys
from contextlib import suppress

from python_calamine import CalamineSheet, CalamineWorkbook


def _convert_sheet(sheet: CalamineSheet, decimal_mark: str) -> bytes:
    def format_number(number: float) -> str:
        digits = repr(number).removesuffix(".0")
        # Three decimals, as in 1.009, could be read as a thousands group.
        return (digits + "0" if digits[-4:-3] == "." and "e" not in digits else digits).replace(
            ".", decimal_mark
        )

    text = io.StringIO()
    # Leading empty rows are kept, so that line numbers are the sheet's row numbers.
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [format_number(cell) if type(cell) is float else cell for cell in row]
        for row in sheet.iter_rows()
    )
    return text.getvalue().encode()


def _convert_workbook(memory_limit: int, decimal_mark: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # This fails if the inherited limit is already lower.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
    sheets = {
        sheet.name: _convert_sheet(sheet, decimal_mark)
        for sheet in (
            workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in workbook.sheet_names
        )
        if sheet.height
    }
    index = json.dumps({name: len(text) for name, text in sheets.items()})
    sys.stdout.buffer.writelines([index.encode(), b"\n", *sheets.values()])


if __name__ == "__main__":
    _convert_workbook(int(sys.argv[1]), sys.argv[2])
