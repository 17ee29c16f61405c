"""Conventional names of file columns and message fields, by role.

Each constant is a tuple of regular expressions, the likeliest first, for a name in lower case
without punctuation. Where a role has several constants, the broader ones need more evidence from
the values.
"""

import re
from collections.abc import Iterable, Sequence

TIMESTAMP = ("time", "timestamp", "ts", "eventtime", "sourcetimestamp", "datetime", "measuredat")
#: Also a date alone, or an elapsed time.
TIME = (
    *TIMESTAMP,
    r"(?:event|local|utc|unix|epoch|sample|reading|measurement|record|log|elapsed)?"
    r"(?:time|timestamp|datetime|date|ts|epoch|unix|zeit|zeitstempel|datum|fecha)"
    r"(?:utc|local|unix|epoch|s|sec|seconds|ms|millis|us|ns)?",
)
#: Also names with other meanings, such as T for a temperature.
POSSIBLE_TIME = (
    *TIME, "t", "dt", "ds", "when", r"(?:created|recorded|measured|observed)(?:at)?", "index",
    "column1",
)  # fmt: skip
#: One expression for each part, from the largest unit to the smallest.
DATE_PARTS = ("year|yyyy|yr", "month|mo|mon", "day|dd|dy")
TIME_OF_DAY_PARTS = ("hour|hh|hr", "minute|min|mn", "second|sec|ss")
CALENDAR_FEATURE = ("year", "month", "day", "hour", "minute", "weekday", "dayofweek", "dayofyear")

DEVICE = (
    "device", "deviceid", "devicename", "host", "hostname", "instance", "machine", "machineid",
    "asset", "assetid", "deveui", "station", "stationid", "nodeid", "serialnumber", "sensorid",
)  # fmt: skip
#: Also names that identify a device if their values repeat.
LIKELY_DEVICE = (
    *DEVICE,
    r"(?:device|dev|machine|asset|equipment|host|server|node|instance|station|turbine|vehicle"
    r"|meter|unique|series|client|thing)(?:id|name|no|number|key)?",
    r"(?:unit|pump|site|item)id",
    r"serial(?:no)?",
)
#: Also names that identify a device if that explains duplicate times.
POSSIBLE_DEVICE = (
    *LIKELY_DEVICE, r".*(?:id|no|number)", "sensor", "unit", "pump", "site", "engine", "line",
    "room", "store", "name", "level0",
)  # fmt: skip
#: Required as well if the values are numeric, since `meter` or `serial` may be a measurement.
NUMERIC_DEVICE = ("device", r".+id")
#: The kind of equipment.
DEVICE_TYPE = (r"(?:device|asset|equipment|machine|unit)?(?:type|kind|class|category|model)", "job")
#: The scope within which a device's name is unique.
DEVICE_SCOPE = (
    r"(?:site|plant|factory|facility|region|dc|datacenter|cluster|tenant|application|publisher)"
    r"(?:id|name)?",
)
#: Names of fields that describe a device, even if their values are numbers.
DEVICE_LABEL = (
    *DEVICE_TYPE, *DEVICE_SCOPE,
    r"(?:line|area|zone|hall|building|floor|room|bay|cell|rack|location|group|team|customer"
    r"|vendor|manufacturer|environment|env)(?:id|name|no|number)?",
)  # fmt: skip

#: Names that identify a channel even if only one occurs per device and time.
UNAMBIGUOUS_CHANNEL = (
    "tag", "tagname", "metric", "measurement", "signal", "variable", "parameter",
)  # fmt: skip
#: Names that identify a channel even beside numeric columns other than the value.
CHANNEL = (
    r"(?:tag|channel|metric|variable|parameter|field|signal|quantity)(?:name|id)?", "entityid",
)  # fmt: skip
#: The group of a channel, as in InfluxDB.
MEASUREMENT = ("measurement",)
#: Also names that identify a channel if the value is the only numeric field.
POSSIBLE_CHANNEL = (
    "channel", *UNAMBIGUOUS_CHANNEL, "field", "point", "name", "key", "type", "sensor", "sensorid",
    "n", *CHANNEL, r"(?:sensor|point|measurement|measure)(?:name|type)?",
)  # fmt: skip
NUMERIC_CHANNEL = (r"(?:tag|channel|metric|signal|point)id",)
VALUE = ("value", "v", "val", "reading", "measurement", "measuredvalue")
#: Also names that hold the value if nothing else is numeric.
POSSIBLE_VALUE = (*VALUE, "state")
QUALITY = ("quality", "q", r"(?:data|opc)quality|quality(?:code|flag)")
UNIT = ("units?", "uom", "unitofmeasure(?:ment)?", "engunits?")
#: Text that recurs as an id does, but describes a reading or a device's condition.
STATUS = (
    r".*(?:status|state|mode|alarm|error|fault|quality|severity|note|comment|event)(?:code|id|s)?",
)

LABEL = (
    r"(?:is)?(?:anomaly|anomalous|outlier|attack|changepoint)(?:label)?", r"labels?", "groundtruth",
)  # fmt: skip
ROW_NUMBER = (
    "no", "nr", "n", "id", "idx", "index", r"(?:row|line|record|sample)(?:id|no|num|number)?",
    "seq", "sequence", r"unnamed\d*", "column1", "table", "",
)  # fmt: skip


def matches_name(name: str, patterns: Sequence[str]) -> bool:
    """Return whether a name matches `patterns`, ignoring case, punctuation and a bracketed unit."""
    normalized_name = re.sub(r"(?<=.)[(\[].*|[\W_]", "", name.casefold())
    return re.fullmatch("|".join(patterns), normalized_name) is not None


def get_leaf_name(path: str) -> str:
    """Return the letters and digits of the last component of a dotted `path`, in lower case."""
    return re.sub("[^a-z0-9]", "", path.rpartition(".")[2].lower())


def matches_path(path: str, patterns: Sequence[str]) -> bool:
    return matches_name(get_leaf_name(path), patterns)


def rank_id_part(path: str) -> int:
    """Return a sort key for fields that separate a sample equally well: the likeliest id first.

    A type or a line separates the devices of a small sample only by coincidence.
    """
    return 0 if matches_path(path, DEVICE_SCOPE) else 2 if matches_path(path, DEVICE_LABEL) else 1


def find_path(paths: Iterable[str], patterns: Sequence[str]) -> str | None:
    """Return the path that matches the earliest of `patterns`, or None if none matches."""
    matches = [path for path in paths if matches_path(path, patterns)]
    return next((path for p in patterns for path in matches if matches_path(path, [p])), None)
