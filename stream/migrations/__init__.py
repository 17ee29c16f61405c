"""The version of each stored format, and the migrations that upgrade older data on read.

Each module declares one `StoredFormat`. Migrations work on plain decoded data (mappings and
arrays) and import no other part of sensorcast, so that later changes cannot alter them.
"""
