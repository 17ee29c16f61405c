"""One module for each file format.

To add a format, write a module here with a `base.FileFormat`, and add that to `FILE_FORMATS`.
"""

from stream.sources.files.formats import csv, jsonl, parquet, xlsx

#: Binary formats are tried first, then text formats, each in this order. CSV matches any text.
FILE_FORMATS = (parquet.FORMAT, xlsx.FORMAT, jsonl.FORMAT, csv.FORMAT)
