"""Parses a column of date strings as a whole, so that one line's 13/01 disambiguates 01/02."""

import calendar
import re

import polars as pl

from stream.config.base import DAY, HOUR, MINUTE, SECOND
from stream.errors import UserError
from stream.sources.text_formatting import quote_value

_TIME_OF_DAY = (
    r"(?<hour>\d\d?)(?:[:.h](?<minute>\d\d?)(?:[:.](?<second>\d\d?)(?:[.,:](?<fraction>\d+))?)?)?"
    r" ?(?:(?<meridiem>[ap])\.?m\.?)?"
    r" ?(?<zone>(?:z|utc|gmt)? ?"
    r"(?:(?<offset_sign>[-+])(?<offset_hours>\d\d?):?(?<offset_minutes>\d\d)?)?(?: utc)?)"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
#: The groups `a`, `b` and `c` are the three date fields from left to right.
_DATE = (
    r"(?<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/. ]+(?<b>\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?"
    r"[-/., ]+(?<c>\d{1,4})\.?"
)
_DATETIME = rf"^{_WEEKDAY}{_DATE}(?:(?:[t_ ,:@-]+| at ){_TIME_OF_DAY})?$"
#: The designators of the 12-hour clock in other locales. Some precede the time.
_MERIDIEMS = {
    "am": r"a\.\s?m\.|f\.?m\.?|vorm\.?|ap\.|dop\.|de\.|π\.?μ\.?|öö|上午|午前|오전",
    "pm": r"p\.\s?m\.|e\.?m\.?|nachm\.?|ip\.|odp\.|du\.|μ\.?μ\.?|ös|下午|午後|오후",
}
#: Substitutions that convert zone names, compact dates and `asctime` strings to `_DATETIME`.
_NORMALIZATIONS = (
    (r"([-+]\d\d:?\d\d) ?(?:\[.+\]|\(.+\)|[a-z]{3,5})$", "$1"),
    (r"^(\d{10})$", "${1}00"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)[t_ ]?(\d\d)(\d\d)(\d\d)?", "$1-$2-$3 $4:$5:0$6"),
    (r":0(\d\d)", ":$1"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)($|[t ])", "$1-$2-$3$4"),
    (r"^([a-z ]+ \d\d?) (\d\d:\d\d:\d\d(?: utc)?) (\d{4})$", "$1 $3 $2"),
)
_MONTH_NUMBERS = {
    name.lower(): str(number)
    for number in range(1, 13)
    for name in (calendar.month_abbr[number], calendar.month_name[number])
} | {"sept": "9"}
#: Each key lists the groups that are the year, month and day. Its value is the leading unit.
_FIELD_ORDERS = {"abc": "year", "cba": "day", "cab": "month"}


def _translate_meridiems(text: pl.Series) -> pl.Series:
    for meridiem, pattern in _MERIDIEMS.items():
        text = text.str.replace(rf"(?i)(\d)\s?(?:{pattern})$", f"$1 {meridiem}")
        text = text.str.replace(rf"(?i)(^|\s)(?:{pattern})\s?(\d[\d:.]+)$", f"$1$2 {meridiem}")
    return text


def _extract_fields(text: pl.Series) -> pl.DataFrame:
    """Return a column for each named group of `_DATETIME`, null where a cell does not match."""
    text = text.str.to_lowercase().str.replace_all(r"\s{2,}|[^\S ]", " ")
    if not text.head(100).str.contains(_DATETIME).all():
        text = _translate_meridiems(text)
        for pattern, replacement in _NORMALIZATIONS:
            text = text.str.replace(pattern, replacement)
    return text.str.extract_groups(_DATETIME).struct.unnest()


def are_dates(text: pl.Series) -> bool:
    """Return whether most cells are dates in one field order."""
    fields = _extract_fields(text)
    return any(2 * _compute_days(fields, order).count() > len(text) for order in _FIELD_ORDERS)


def are_times_of_day(text: pl.Series) -> bool:
    """Return whether most cells are times of day without a date."""
    text = _translate_meridiems(text)
    is_match = text.str.to_lowercase().str.contains(f"^{_TIME_OF_DAY}$")
    return 2 * (is_match & text.str.contains(r":|\.\d\d\.|[mM]$")).sum() > len(text)


def has_time_after_midnight(text: pl.Series) -> bool:
    return bool((_extract_fields(text).select(_compute_time_of_day()).to_series() > 0).any())


def parse_dates(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return epoch milliseconds, null where unparsable, and whether each time lacks a zone."""
    fields = _extract_fields(text)
    time = _parse_days(fields, text) * DAY + _compute_time_of_day() - _compute_utc_offset()
    return fields.select(time).to_series(), fields["zone"].fill_null("") == ""


def _compute_utc_offset() -> pl.Expr:
    """Return milliseconds, or null for a false offset, as in `08:00-08:10` or `08-10`."""
    magnitude = _cast_field("offset_hours") * HOUR + _cast_field("offset_minutes") * MINUTE
    is_valid = (magnitude <= 14 * HOUR) & (magnitude % (15 * MINUTE) == 0)
    is_negative = (pl.col("offset_sign") == "-").fill_null(False)
    return (
        pl.when(is_valid & ~is_negative)
        .then(magnitude)
        .when(is_valid & pl.col("minute").is_not_null())
        .then(-magnitude)
    )


def parse_formatted_dates(text: pl.Series, time_format: str) -> tuple[pl.Series, bool]:
    """Like `parse_dates`, with an explicit `strptime` format."""
    # Python's %f is a decimal fraction, whereas polars' %f counts nanoseconds.
    polars_format = time_format.replace(".%f", "%.f").replace("%z", "%#z")
    text = _translate_meridiems(text) if "%p" in time_format else text
    # Polars requires minutes if the format has hours.
    if not re.search("%-?[MRTXcs+]", polars_format) and re.search("%-?[HI]", polars_format):
        text, polars_format = text + " 00", polars_format + " %M"
    try:
        time = text.str.to_datetime(polars_format, time_unit="ms", strict=False)
    except pl.exceptions.PolarsError:
        raise UserError(
            f"input.time_format {quote_value(time_format)} is invalid. "
            "Expected a format such as %d/%m/%Y %H:%M."
        ) from None
    return time.dt.epoch("ms"), not re.search("%[#:]*z|%[s+]", polars_format)


def _cast_field(field: str) -> pl.Expr:
    return pl.col(field).cast(pl.Int64, strict=False).fill_null(0)


def _compute_time_of_day() -> pl.Expr:
    """Return milliseconds since midnight, or null if a field is out of range."""
    hour, minute, second = map(_cast_field, ("hour", "minute", "second"))
    is_pm = (pl.col("meridiem") == "p").cast(pl.Int64)
    hour = pl.when(hour <= 12).then(hour % 12 + 12 * is_pm).fill_null(hour)
    fraction = pl.col("fraction").str.pad_end(3, "0").str.head(3).cast(pl.Int64, strict=False)
    time = hour * HOUR + minute * MINUTE + second * SECOND + fraction.fill_null(0)
    return pl.when(time <= DAY, minute < 60, second <= 60).then(time)


def _compute_days(fields: pl.DataFrame, order: str) -> pl.Series:
    """Return days since 1970, null where the fields are not a valid date in `order`.

    `order` is ignored for a date that starts with a four-digit year or has a month name.
    """
    a, b, c = map(pl.col, "abc")
    iso = (
        pl.when(a.str.contains(r"^\d{4}$"))
        .then(pl.concat_str(a, b, c, separator="-"))
        .when(a.is_in(list(_MONTH_NUMBERS)))
        .then(pl.concat_str(c, a, b, separator="-"))
        .when(b.is_in(list(_MONTH_NUMBERS)))
        .then(pl.concat_str(c, b, a, separator="-"))
        .otherwise(pl.concat_str(*order, separator="-"))
        .str.replace(r"^([0-6]\d-)", "20$1")
        .str.replace(r"^(\d\d-)", "19$1")
        .str.replace_many({f"-{name}-": f"-{number}-" for name, number in _MONTH_NUMBERS.items()})
    )
    date = pl.when(iso.str.contains(r"^[12]\d{3}-")).then(iso).str.to_date("%Y-%m-%d", strict=False)
    return fields.select(date.cast(pl.Int64)).to_series()


def _parse_days(fields: pl.DataFrame, text: pl.Series) -> pl.Series:
    """Return days since 1970 in the field order that parses the most dates. Raise on a tie."""
    dates = fields.select("a", "b", "c").unique(maintain_order=True)
    days_by_order = {order: _compute_days(dates, order) for order in _FIELD_ORDERS}
    max_count = max(days.count() for days in days_by_order.values())
    orders = [order for order, days in days_by_order.items() if days.count() == max_count]
    # With two-digit years, a first field with more distinct values than the last is not the year.
    if len(orders) > 1 and dates["a"].n_unique() > dates["c"].n_unique():
        orders = [order for order in orders if order != "abc"]
    days = days_by_order[orders[0]]
    if any(not days_by_order[order].equals(days) for order in orders[1:]):
        example = _translate_meridiems(text.filter(fields["a"].is_not_null()).head(1))[0]
        options = " or ".join(
            f"--set 'input.time_format=\"{_infer_time_format(example, order)}\"' "
            f"if the {_FIELD_ORDERS[order]} is first"
            for order in orders
        )
        raise UserError(
            f"day and month are ambiguous in dates such as {quote_value(example)}. Use {options}."
        )
    return fields.select("a", "b", "c").join(
        dates.with_columns(days=days), on=["a", "b", "c"], how="left", maintain_order="left"
    )["days"]


def _infer_time_format(example: str, order: str) -> str:
    """Return the `strptime` format of the numeric date `example`, with its fields in `order`."""
    example, offset_count = re.subn(r"(?<=\d\d:\d\d)(.*?)(?:Z|[-+]\d\d:?\d\d)$", r"\1", example)
    year_code = "%Y" if re.search(r"^\D*\d+\D+\d+\D+\d{4}", example) else "%y"
    date_codes = dict(zip(order, (year_code, "%m", "%d"), strict=True))
    example, meridiem_count = re.subn("(?i)[ap]m", "%p", example)
    hour_code = "%I" if meridiem_count else "%H"
    codes = iter([*(date_codes[group] for group in "abc"), hour_code, "%M", "%S", "%f"])
    example = re.sub(r"""["'\\\n]""", "", example)
    return re.sub(r"\d+", lambda digits: next(codes, digits[0]), example) + "%z" * offset_count
