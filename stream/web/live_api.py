"""Builds the responses under `/api`, which the live page polls."""

from collections import Counter
from itertools import islice

import numpy as np

from stream.config.base import format_duration
from stream.monitor import GroupMonitor, Monitor
from stream.web import views

_MAX_RANKED_DEVICES = 50


def get_fleet_view(monitor: Monitor, search: str = "") -> views.View:
    """Return the worker's state, and a ranking of the devices that match `search`."""
    config, groups = monitor.config, monitor.groups.values()
    with monitor.lock:
        latest_time = max(group.get_latest_row_time(default=0) for group in groups)
        status_counts: Counter[str] = Counter()
        for group in groups:
            status_counts.update(group.device_table.count_by_status())
        now = monitor.clock()
        return {
            "device_count": status_counts.total(),
            "alerting_device_count": sum(len(group.incidents.open_by_device) for group in groups),
            "status_counts": dict(status_counts),
            "ranking": _rank_devices(monitor, search.strip()),
            "row_count": monitor.row_count,
            "latest_time": views.to_display_time(latest_time, config)
            if monitor.row_count
            else None,
            "timezone": config.timezone,
            "health": monitor.health,
            "heartbeat_age_ms": now - monitor.health.heartbeat_time,
            "data_age_ms": now - max(group.last_batch_time for group in groups),
        }


def get_model_view(monitor: Monitor, device_id: str) -> views.View:
    """Return the model, accuracy and drift of the device's group, or else of the first group."""
    with monitor.lock:
        group, _ = _find_device(monitor, device_id) or (next(iter(monitor.groups.values())), "")
        return {
            "group": group.config.group_name,
            "step": format_duration(group.config.step_ms),
            **{key: group.model_summary.get(key) for key in ("id", "network")},
            "warm_up_progress": group.warm_up_progress,
            "accuracy": views.build_accuracy_views(
                group.accuracy.recent_sums, group.accuracy.leads
            ),
            "drifting_channels": group.drift_detector.get_drifting_channels(),
            "events": views.build_event_views(group.recent_events, group.config),
        }


def get_device_view(monitor: Monitor, device_id: str) -> views.View | None:
    """Return the rows, forecast and incidents of a device, or None if it is unknown.

    A device without series of its own is cached from now on, and backfilled at the next heartbeat.
    """
    with monitor.lock:
        if not (found := _find_device(monitor, device_id)):
            return None
        group, device = found
        cache = group.exported_rows
        if device not in cache:
            cache = group.viewed_rows
            cache.track_device(device)
        labels = _get_labels(group, device)
        if group.config.timezone != monitor.config.timezone:
            labels.append(f"times in {group.config.timezone}")
        return views.build_device_view(
            device_id,
            cache.get_rows(device),
            group.incidents.get_device_alerts(device),
            group.config,
            cache.get_latest_forecast(device),
            monitor.clock(),
        ) | {"labels": labels}


def _find_device(monitor: Monitor, device_id: str) -> tuple[GroupMonitor, str] | None:
    """Return the group and name of a device.

    `device_id` is a name, which refers to the first group that has it, or `<group>:<name>`.
    """
    for group in monitor.groups.values():
        if device_id in group.device_table:
            return group, device_id
    group_name, _, device = device_id.partition(":")
    if group_name in monitor.groups and device in monitor.groups[group_name].device_table:
        return monitor.groups[group_name], device
    return None


def _get_device_id(monitor: Monitor, group: GroupMonitor, device: str) -> str:
    """Return the shortest id that `_find_device` resolves to `device` of `group`."""
    is_first = _find_device(monitor, device) == (group, device)
    return device if is_first else f"{group.config.group_name}:{device}"


def _get_labels(group: GroupMonitor, device: str) -> list[str]:
    """Return the group and labels of `device`, each as `name=value`."""
    group_labels = [f"group={name}"] if (name := group.config.group_name) else []
    return group_labels + list(map("=".join, group.device_table.get_labels(device).items()))


def _search_devices(group: GroupMonitor, search: str) -> list[str]:
    """Return the devices that match every word of `search`, ignoring case.

    A word matches a part of the name, the group or a label's value, or a whole `name=value`.
    """
    words, table = search.lower().split(), group.device_table
    # By `id` of a label dict, which devices share: the words that those labels do not match.
    unmatched_words: dict[int, list[str]] = {}
    devices = []
    for device, labels in zip(table, table.device_labels[table.get_occupied_slots()], strict=True):
        if id(labels) not in unmatched_words:
            pairs = [pair.lower() for pair in _get_labels(group, device)]
            values = " ".join(pair.partition("=")[2] for pair in pairs)
            unmatched_words[id(labels)] = [
                word for word in words if word not in pairs and word not in values
            ]
        if all(map(device.lower().__contains__, unmatched_words[id(labels)])):
            devices.append(device)
    return devices


def _rank_devices(monitor: Monitor, search: str) -> list[views.View]:
    """Return an exact match of `search`, then alerting devices, then others, each by score."""
    ranking = [
        (group, entry)
        for group in monitor.groups.values()
        for entry in _list_ranking_candidates(group, search)
    ]
    ranking.sort(
        key=lambda item: (
            item[1]["name"] != search,
            not item[1]["incident_kind"],
            -np.nan_to_num(item[1]["score"], nan=-1),
        )
    )
    return [
        entry | {"name": _get_device_id(monitor, group, entry["name"])}
        for group, entry in ranking[:_MAX_RANKED_DEVICES]
    ]


def _list_ranking_candidates(group: GroupMonitor, search: str) -> list[views.View]:
    table, incidents = group.device_table, group.incidents
    candidates, alerting_devices = None, incidents.iter_alerting_devices()
    if search:
        matches = _search_devices(group, search)
        candidates = table.find_slots(matches)
        alerting_devices = filter(set(matches).__contains__, alerting_devices)
    slots = table.get_top_slots("score", _MAX_RANKED_DEVICES, candidates)
    slots += table.find_known_slots(
        [search, *islice(alerting_devices, _MAX_RANKED_DEVICES)]
    ).tolist()
    return [
        views.build_ranking_entry(
            table, slot, "score", incidents.get_open_alerts(table.device_names[slot])
        )
        for slot in dict.fromkeys(slots)
    ]
