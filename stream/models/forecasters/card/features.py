"""The inputs of the pretrained CARD, computed from a window with gaps.

Windows are relative to each channel's newest value. All features are in units of the window's
typical change, so that neither the level nor the unit of a channel matters.
"""

from functools import reduce
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from stream.models.forecasters.card.templates import (
    MaskedSeries,
    average_cycles,
    compute_decay_weights,
    compute_similarity_weights,
    detect_period,
    gather_cycles,
)

#: The rows in a patch, and the newest rows that are seen one by one.
PATCH_ROWS, RECENT_ROWS = 24, 96
#: The rows before those, which are seen as means of `POOL_ROWS` rows.
OLDER_ROWS, POOL_ROWS = 384, 8
#: The rows in a window. Shorter histories are padded with gaps.
WINDOW_ROWS = 512
#: The rows on each side that the smoothed template averages.
_SMOOTHING_ROWS = 4
#: The most cycles that are averaged for the primary, the secondary and the detected period.
_PRIMARY_CYCLES, _SECONDARY_CYCLES, _DETECTED_CYCLES = 14, 4, 4
_VARIOGRAM_LAGS, _RECENT_LAGS = (1, 2, 4, 12, 24, 48, 96), (1, 4, 24)
_MEAN_ROWS = (2, 4, 8, 24, RECENT_ROWS)
#: The rows over which each slope is measured, and the most leads that it is continued for.
_SLOPE_ROWS, _MAX_SLOPE_LEADS = (1, 6, 32), 128
SHAPE_COUNT, LEVEL_COUNT, STATISTIC_COUNT, LEAD_FEATURE_COUNT = 10, 22, 102, 7
#: The series in a recent, an older and the future patch.
RECENT_SERIES, OLDER_SERIES, FUTURE_SERIES = 7, 3, 8


class Features(NamedTuple):
    """Every tensor ends with the axes [channel, batch]."""

    #: The unit of all the others, in the window's units.
    scale: Tensor
    statistics: Tensor
    #: [token, feature]: patches of the newest rows, of pooled older rows, and of the rows ahead.
    recent_patches: Tensor
    older_patches: Tensor
    future_patch: Tensor
    #: [level]: constants that a forecast can move towards.
    levels: Tensor
    #: [shape, lead]: each template's change from the newest row, and continued slopes.
    shapes: Tensor
    #: [anchor, lead]: the mean primary cycle, the estimate, the mean secondary cycle, and 0.
    anchors: Tensor
    #: [feature, lead]: the situation at each lead, on which the interval's width depends.
    lead_features: Tensor
    minimum: Tensor
    maximum: Tensor


def compress_range(x: Tensor) -> Tensor:
    """Return a function of `x` that is linear near 0 and grows like a square root."""
    return x * (1 + x.abs()).rsqrt()


def compress_size(x: Tensor) -> Tensor:
    """Return a logarithm of non-negative `x` that is finite at 0."""
    return 0.5 * (x + 0.01).log()


def _compute_scale(series: MaskedSeries) -> Tensor:
    deviations = MaskedSeries((series.values - series.compute_mean()).abs(), series.mask)
    changes = series.compute_changes(12)
    recent = changes.select_rows(-RECENT_ROWS).compute_mean()
    step = series.select_rows(-RECENT_ROWS).compute_changes(1).compute_mean()
    return 0.4 * (changes.compute_mean() + recent + step) + 0.1 * deviations.compute_mean() + 1e-4


def compute_moving_average(x: Tensor) -> Tensor:
    """Return the centred moving average of `x`, which is `2 * _SMOOTHING_ROWS` rows shorter."""
    width = 2 * _SMOOTHING_ROWS + 1
    shifted = (x[start : len(x) - width + 1 + start] for start in range(width))
    return reduce(torch.add, shifted) / width


def _build_templates(
    series: MaskedSeries,
    periods: Tensor,
    detected_period: Tensor,
    estimate: MaskedSeries,
    cycle_counts: tuple[int, int],
) -> tuple[list[MaskedSeries], Tensor, Tensor]:
    """Return the templates over the rows of `estimate`, and two measures for each row ahead.

    The measures are the dispersion of the primary cycles, and their change from row to row.
    """
    lead_count = len(estimate.values) - RECENT_ROWS
    past_rows, future_rows = RECENT_ROWS + _SMOOTHING_ROWS, lead_count + _SMOOTHING_ROWS
    primary, secondary, detected = (
        gather_cycles(series, period, count, past_rows, future_rows)
        for period, count in zip(
            (*periods, detected_period), (*cycle_counts, _DETECTED_CYCLES), strict=True
        )
    )
    decay, level = compute_decay_weights(primary), series.select_rows(-RECENT_ROWS).compute_mean()
    mean = average_cycles(primary, decay).fill_from(level)
    others = (
        MaskedSeries(primary.values[0], primary.mask[0]),
        average_cycles(secondary, compute_decay_weights(secondary)),
        average_cycles(detected, compute_similarity_weights(series, detected, past_rows)),
        average_cycles(primary, compute_similarity_weights(series, primary, past_rows)),
    )
    templates = [
        template.fill_from(mean.values).select_rows(_SMOOTHING_ROWS, -_SMOOTHING_ROWS)
        for template in (mean, *others)
    ]
    templates.insert(1, estimate.fill_from(templates[0].values))
    templates.append(MaskedSeries(compute_moving_average(mean.values), templates[0].mask))
    ahead, before = (slice(past_rows - lag, past_rows - lag + lead_count) for lag in (0, 1))
    values, weights = primary.values[:, ahead], primary.mask[:, ahead] * decay
    dispersion = MaskedSeries((values - mean.values[ahead]).abs(), weights).compute_mean()
    change = (values - primary.values[:, before]).abs()
    return (
        templates,
        dispersion,
        MaskedSeries(change, weights * primary.mask[:, before]).compute_mean(),
    )


def _describe_residual(residual: MaskedSeries) -> tuple[list[Tensor], list[Tensor]]:
    """Return the sizes of a template's recent errors, and their signed means."""
    sizes = [residual.compute_changes(lag).compute_mean() for lag in _RECENT_LAGS]
    absolute = MaskedSeries(residual.values.abs(), residual.mask)
    sizes += [absolute.compute_mean(), absolute.select_rows(-PATCH_ROWS // 2).compute_mean()]
    return sizes, [residual.select_rows(-rows).compute_mean() for rows in (6, 32)]


def _cut_patches(series: list[Tensor]) -> Tensor:
    pattern = "series (token row) channel b -> token (series row) channel b"
    return rearrange(series, pattern, row=PATCH_ROWS)


def _pool_older_rows(series: MaskedSeries, changes: MaskedSeries) -> Tensor:
    means, change_means = (
        MaskedSeries(
            *(
                rearrange(x, "(row pool) channel b -> pool row channel b", pool=POOL_ROWS)
                for x in whole.select_rows(-RECENT_ROWS - OLDER_ROWS, -RECENT_ROWS)
            )
        )
        for whole in (series, changes)
    )
    return _cut_patches(
        [
            compress_range(means.compute_mean()),
            compress_range(change_means.compute_mean()),
            means.mask.mean(0),
        ]
    )


def count_cycles(periods: tuple[int, int]) -> tuple[int, int]:
    """Return how many cycles of each calendar period the templates can find in a window."""
    primary, secondary = ((WINDOW_ROWS - 1) // period + 1 for period in periods)
    return min(primary, _PRIMARY_CYCLES), min(secondary, _SECONDARY_CYCLES)


def build_features(
    window: MaskedSeries,
    periods: Tensor,
    estimate: MaskedSeries,
    cycle_counts: tuple[int, int] = (_PRIMARY_CYCLES, _SECONDARY_CYCLES),
) -> Features:
    """Compute the features of `window` [row, channel, batch], of `WINDOW_ROWS` rows.

    `periods` [2, 1, batch or 1] holds the primary and the secondary calendar period in rows.
    `estimate` is what known-future channels predict for the newest `RECENT_ROWS` rows and for at
    least `PATCH_ROWS` rows ahead; its length sets the number of leads. `cycle_counts` may be
    lowered to the result of `count_cycles`, which saves work.
    """
    scale = _compute_scale(window)
    series = MaskedSeries(window.values * window.mask / scale, window.mask)
    estimate = MaskedSeries((estimate.values / scale).clamp(-1e3, 1e3), estimate.mask)
    recent, changes = series.select_rows(-RECENT_ROWS), series.compute_changes(1)
    period, prominence = detect_period(MaskedSeries(compress_range(series.values), series.mask))
    templates, dispersion, change = _build_templates(
        series, periods, period, estimate, cycle_counts
    )
    past = [template.select_rows(0, RECENT_ROWS) for template in templates]
    ahead = [template.select_rows(RECENT_ROWS) for template in templates]
    residuals = [MaskedSeries(recent.values - x.values, recent.mask * x.mask) for x in past]
    # Gaps hold 0, which is the newest value, so they can't extend the range.
    minimum, maximum, mean = series.values.amin(0), series.values.amax(0), series.compute_mean()

    levels = [series.select_rows(-rows).compute_mean() for rows in _MEAN_ROWS]
    levels += [mean, minimum, maximum]
    sizes = [series.compute_changes(lag).compute_mean() for lag in _VARIOGRAM_LAGS]
    sizes += [recent.compute_changes(lag).compute_mean() for lag in _RECENT_LAGS]
    sizes += [changes.select_rows(-rows).compute_mean() for rows in (4, PATCH_ROWS)]
    steps = MaskedSeries(recent.values.diff(dim=0), recent.mask[1:] * recent.mask[:-1])
    slopes = torch.stack([steps.select_rows(-rows).compute_mean() for rows in _SLOPE_ROWS])
    bends = steps.compute_changes(1)
    roughness = torch.stack([bends.select_rows(-rows).compute_mean() for rows in (3, 12, 90)])
    shares = [
        MaskedSeries(condition.to(scale.dtype), mask).compute_mean()
        for condition, mask in (
            (changes.values == 0, changes.mask),
            (series.values == minimum, series.mask),
            (series.values > mean, series.mask),
            (series.values > 0, series.mask),
        )
    ]
    for template, residual in zip(past, residuals, strict=True):
        residual_sizes, (short_mean, long_mean) = _describe_residual(residual)
        sizes += residual_sizes
        levels += [template.values[-1], short_mean]
        shares += [residual.mask.mean(0), compress_range(long_mean)]
    row_count = series.mask.sum(0)
    counts = [row_count, *(x.expand_as(scale) for x in (*periods, period))]
    shares += [0.3 * (count + 1).log() - 1 for count in counts]
    shares += [4 * prominence, *(x.mask[:PATCH_ROWS].mean(0) for x in ahead[:4])]
    statistics = [compress_size(torch.stack(sizes)), compress_range(torch.stack(levels))]
    statistics += [compress_range(12 * slopes), 0.7 * compress_size(10 * roughness)]

    shapes = torch.stack([x.values - y.values[-1] for x, y in zip(ahead, past, strict=True)])
    primary, estimated, _, secondary = ahead[:4]
    lead_features = [
        *(compress_size(x) for x in (dispersion, change, (primary.values - minimum).abs())),
        compress_size((shapes[-1] - shapes[0]).abs()),
        *(x.mask for x in (primary, estimated, secondary)),
    ]
    lead = torch.arange(1, shapes.shape[1] + 1, device=scale.device).clamp(max=_MAX_SLOPE_LEADS)
    # A slope counts only as far as it stands out from the noise.
    slopes = slopes * slopes.abs() / (slopes.abs() + 2 * roughness[1] + 1e-6)
    lines = slopes[:, None] * lead[:, None, None]
    recent_series = [compress_range(x.values * x.mask) for x in (recent, *residuals[:5])]
    future_series = [*compress_range(shapes[:5, :PATCH_ROWS]), lead_features[0][:PATCH_ROWS]]
    padded_changes = MaskedSeries(*(torch.cat([x[:1], x]) for x in changes))
    return Features(
        scale=scale,
        statistics=torch.cat([*statistics, torch.stack(shares)]),
        recent_patches=_cut_patches([*recent_series, recent.mask]),
        older_patches=_pool_older_rows(series, padded_changes),
        future_patch=_cut_patches([*future_series, *(x.mask[:PATCH_ROWS] for x in ahead[:2])]),
        levels=torch.stack(levels),
        shapes=torch.cat([shapes, lines]),
        anchors=torch.stack([primary.values, estimated.values, secondary.values, 0 * dispersion]),
        lead_features=torch.stack(lead_features),
        minimum=minimum,
        maximum=maximum,
    )
