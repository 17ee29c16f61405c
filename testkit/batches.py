"""Synthetic pipeline results, for testing and benchmarking the monitor without the pipeline."""

import numpy as np

from stream.batches.alerts import Alert, Cause, compute_incident_id
from stream.batches.forecasts import AlignedForecasts, Forecasts, get_tracked_leads
from stream.batches.readings import Rows
from stream.batches.results import ScoredBatch
from stream.batches.scores import ANOMALY_THRESHOLD, TOP_CHANNEL_COUNT, Scores, ScoreStatus
from stream.config import Config

START_TIME, STEP_MS, _HORIZON = 1_767_571_200_000, 60_000, 24


def make_config(channels=("temp", "rpm"), **settings):
    return Config.from_settings(
        {"name": "pumps", "step": "1m", "channels": list(channels), **settings}
    )


def make_scored_batch(
    values,
    errors=0.5,
    score=0.2,
    device_names=None,
    first_step=0,
    first_slot=0,
    with_forecasts=True,
):
    """Return a batch with one row for each step and device of `values` [step, device, channel].

    `errors` (value minus forecast) broadcasts to `values`, and `score` to [step, device]. Bands
    have a half-width of 1, and the error of the last-value forecast is 2.
    """
    step_count, device_count, channel_count = values.shape
    row_count, lead_count = step_count * device_count, len(get_tracked_leads(_HORIZON))
    device_names = device_names or [f"d{first_slot + index}" for index in range(device_count)]
    device_index = np.tile(np.arange(device_count), step_count)
    steps = np.repeat(np.arange(first_step, first_step + step_count), device_count)
    rows = Rows(
        slot=first_slot + device_index,
        device=np.array(device_names, object)[device_index],
        time=START_TIME + steps * STEP_MS,
        values=values.reshape(row_count, channel_count).astype(float),
        faulty=np.zeros((row_count, channel_count), bool),
    )
    score = np.broadcast_to(score, (step_count, device_count)).ravel().astype(np.float32)
    top_channel_zeros = np.zeros((row_count, TOP_CHANNEL_COUNT))
    scores = Scores(
        score=score,
        reconstruction=score,
        status=np.where(np.isnan(score), ScoreStatus.WARMING_UP, ScoreStatus.OK),
        history=np.zeros(row_count, np.int64),
        progress=np.ones(row_count, np.float32),
        channel=top_channel_zeros.astype(int),
        share=top_channel_zeros,
        actual=top_channel_zeros,
        expected=top_channel_zeros,
        lower=top_channel_zeros,
        upper=top_channel_zeros,
        learnable=np.ones(row_count, bool),
        in_incident=score >= ANOMALY_THRESHOLD,
        channel_expected=rows.values,
        channel_tolerance=np.ones(rows.values.shape),
    )
    aligned = (values - errors).reshape(row_count, 1, channel_count).repeat(lead_count, 1)
    aligned_forecasts = AlignedForecasts(
        forecast=aligned,
        lower=aligned - 1,
        upper=aligned + 1,
        naive=(rows.values[:, None] - 2).repeat(lead_count, 1),
        scale=np.ones(rows.values.shape),
    )
    origin_rows = rows[: row_count if with_forecasts else 0]
    forecast = origin_rows.values[:, :, None].repeat(_HORIZON, 2)
    forecasts = Forecasts(
        device=origin_rows.device,
        origin=origin_rows.time,
        network=np.full(len(origin_rows), "card", object),
        value=forecast,
        lower=forecast - 1,
        upper=forecast + 1,
    )
    return ScoredBatch(rows, scores, aligned_forecasts, forecasts, model_id="v1")


def make_alert(
    device, event="opened", kind="anomaly", channel="temp", started=START_TIME, time=None
):
    contributions = () if kind == "silence" else (Cause(channel, 1.0, 9.0, 5.0),)
    return Alert(
        id=compute_incident_id(kind, device, started), event=event, kind=kind, device=device,
        time=time or started, started=started, peak=3.0, channels=contributions,
        summary=f"{channel} of {device} is anomalous.",
    )  # fmt: skip
