"""Separates numbers from their units, which dashboards append and scale: `910 W`, `1.02 kW`."""

import numpy as np
import polars as pl

from stream.batches.base import FloatArray
from stream.errors import UserError
from stream.sources.text_formatting import format_names, quote_value

#: A unit does not start as an exponent does.
_NUMBER_WITH_UNIT = r"^([-+]?[\d.,' ]*\d) ?((?:[%°\p{L}--eE]|[eE]\p{L})[\p{L}°%/23]{0,8})$"
#: NFKC converts the micro sign to the Greek letter.
_PREFIXES = {
    "": 1.0, "p": 1e-12, "n": 1e-9, "\u03bc": 1e-6, "u": 1e-6, "m": 1e-3, "c": 1e-2, "h": 1e2,
    "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12,
    "Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40,
}  # fmt: skip
_SECONDS = {"ns": 1e-9, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "mins": 60.0} | {
    "h": 3600.0, "hour": 3600.0, "hours": 3600.0, "day": 86_400.0, "days": 86_400.0,
}  # fmt: skip
_MAGNITUDES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6, "Bil": 1e9, "Tri": 1e12}
#: A column with more distinct suffixes is text.
_MAX_UNIT_COUNT = 8


def split_units(text: pl.Series) -> tuple[pl.Series, pl.Series | None, str]:
    """Return `text` without units. If they vary, also each cell's factor to a common unit, and it.

    Raise `UserError` if a column of measurements has units that a factor does not convert.
    """
    is_bare = text.cast(pl.Float64, strict=False).is_not_null()
    if is_bare.sum() == text.count():
        return text, None, ""
    units = text.str.extract(_NUMBER_WITH_UNIT, 2)
    counts = dict(units.drop_nulls().alias("unit").value_counts(sort=True).rows())
    if not 0 < len(counts) <= _MAX_UNIT_COUNT:
        return text, None, ""
    numbers = text.str.replace(_NUMBER_WITH_UNIT, "$1")
    has_bare_numbers = text.filter(is_bare).n_unique() > 2
    if counts.keys() <= _MAGNITUDES.keys() and (has_bare_numbers or len(counts) > 1):
        return numbers, units.fill_null("").replace_strict(_MAGNITUDES), "a plain number"
    if 2 * units.count() <= text.count():
        return text, None, ""
    if len(counts) > 1 and (conversion := _find_common_unit(list(counts))):
        unit, factors = conversion
        return numbers, units.replace_strict(factors, default=1.0), unit
    main_unit, main_count = next(iter(counts.items()))
    if main_count >= 0.95 * units.count():
        return numbers.zip_with((units == main_unit).fill_null(False), text), None, ""
    if len(counts) <= 3 and numbers.n_unique() >= 10 and text.str.contains(r"[ .,°]").any():
        raise UserError(
            f"column {quote_value(text.name)} mixes the units {format_names(counts)}. "
            "Convert it to one unit, or add it to input.ignore."
        )
    return text, None, ""


def compute_unit_factors(tags: pl.Series, units: pl.Series) -> FloatArray:
    """Return each line's factor to one unit per tag, from the unit column of a long file."""
    lines = pl.DataFrame({"tag": tags, "unit": units.str.normalize("NFKC")})
    tag_units = lines.drop_nulls().unique().sort("tag", "unit").group_by("tag").agg("unit")
    rows = []
    for tag, names in tag_units.filter(pl.col("unit").list.len() > 1).sort("tag").rows():
        if not (conversion := _find_common_unit(names)):
            raise UserError(
                f"{quote_value(tag)} has the units {format_names(names)} in column "
                f"{quote_value(units.name)}. Convert it to one unit, or add the column to "
                "input.ignore."
            )
        rows += [(tag, name, conversion[1][name]) for name in names]
    if not rows:
        return np.ones(len(tags))
    factors = pl.DataFrame(rows, ["tag", "unit", "factor"], orient="row")
    lines = lines.join(factors, on=["tag", "unit"], how="left", maintain_order="left")
    return lines["factor"].fill_null(1.0).to_numpy()


def _find_common_unit(units: list[str]) -> tuple[str, dict[str, float]] | None:
    """Return the unit of which all `units` are multiples, and their factors."""
    if _SECONDS.keys() >= set(units):
        return "s", _SECONDS
    for base in (units[0].removeprefix(prefix) for prefix in _PREFIXES):
        factors = {prefix + base: factor for prefix, factor in _PREFIXES.items()}
        # The factor of a squared or cubed unit is not that of its prefix.
        if base and not base.partition("/")[0][-1:].isdigit() and factors.keys() >= set(units):
            return base, factors
    return None
