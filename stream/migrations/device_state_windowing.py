"""Migrations of the state groups of `stream.windowing`."""

from ast import literal_eval

import numpy as np

from stream.migrations.device_state_document import DeviceStateDocument, StoredField, rename_group

#: By version-1 group name: the new group name, and the new name of each renamed field.
_V1_NAMES = {
    "timeline": (
        "timeline",
        {
            "newest": "newest_step",
            "closed": "closed_step",
            "opened": "opened_row_count",
            "rows": "closed_row_count",
            "phase": "row_time_offset",
            "switch": "realignment_step",
            "decided": "realignment_decision_step",
            "missed": "missed_row_count",
            "news": "activity_flags",
            "heard": "last_activity_time",
            "patience": "close_timeout_ms",
            "stray": "last_timestamp",
        },
    ),
    "cells": (
        "open_rows",
        {
            "earliest": "min_time",
            "latest": "max_time",
            "total": "accumulator",
            "extra": "time_or_sine_sum",
            "tally": "reading_count",
            "marks": "flags",
            "overdue": "late_held_value",
            "changed": "held_change_time",
        },
    ),
    "meanings": (
        "channel_transforms",
        {"value": "last_value", "time": "last_time", "peak": "peak_value"},
    ),
    "cadence": (
        "step_advisor",
        {"last": "last_row_time", "run": "gap_count", "span": "total_gap_ms"},
    ),
    "ring": (
        "ring_buffer",
        {
            "written": "write_count",
            "time": "last_row_time",
            "span": "elapsed_steps",
            "rows": "row_count",
        },
    ),
}
#: Version-1 timeline fields of shape [device, 2], and the field that each column becomes.
_V1_TIMELINE_PAIRS = {
    "shift": ("previous_center_offset", "center_offset"),
    "beat": ("phase_mean_cos", "phase_mean_sin"),
}
#: The initial values of the int64 timeline fields that version 1 lacks.
_NEVER = -(2**61)
_V2_TIMELINE_FILLS = {
    "last_advance_time": _NEVER,
    "stalled_tick_count": 0,
    "clock_lead_steps": _NEVER,
    "clock_offset_steps": 0,
    "jump_origin_step": _NEVER,
    "jump_target_step": _NEVER,
    "jump_skipped_steps": 0,
    "late_run_first_step": _NEVER,
    "late_run_last_step": _NEVER,
    "late_run_length": 0,
    "late_run_tick_time": _NEVER,
    "late_run_tick_step": 0,
}
#: By version-1 code.
_V1_AGGREGATIONS = ("mean", "min", "max", "sum", "last", "circular_mean")


def migrate_windowing_v1(document: DeviceStateDocument) -> None:
    """Rename the groups and fields, split the timeline's pairs, and add its new fields."""
    for old_name, (new_name, field_names) in _V1_NAMES.items():
        rename_group(document, old_name, new_name, field_names)
    _derive_channel_keys(document)
    if timeline := document.get("timeline"):
        for old_name, new_names in _V1_TIMELINE_PAIRS.items():
            columns = timeline.fields.pop(old_name).values.T
            timeline.fields.update(zip(new_names, map(StoredField, columns), strict=True))
        activity_time = timeline.fields["last_alive_time"] = timeline.fields["last_activity_time"]
        for name, fill in _V2_TIMELINE_FILLS.items():
            timeline.fields[name] = StoredField(np.full_like(activity_time.values, fill))
        # In version 1, bit 0 (a usable reading arrived) also had the meaning of bit 2 (any did).
        flags = timeline.fields["activity_flags"].values
        timeline.fields["activity_flags"] = StoredField(flags | (flags & 1) << 2)


def _derive_channel_keys(document: DeviceStateDocument) -> None:
    """Move the channels' kinds and aggregation codes from two groups' keys to per-channel keys."""
    if not (open_rows := document.get("open_rows")):
        return
    open_rows.compatibility_key, _, methods_text = open_rows.compatibility_key.partition(
        ", methods "
    )
    methods, kinds = dict(literal_eval(methods_text)), {}
    if transforms := document.get("channel_transforms"):
        kinds = dict(literal_eval(transforms.compatibility_key.removeprefix("kinds ")))
        transforms.compatibility_key = ""
    open_rows.channel_keys = {
        name: (kinds.get(name, "gauge"), _V1_AGGREGATIONS[methods.get(name, 0)])
        for name in open_rows.channel_names
    }
