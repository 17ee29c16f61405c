"""Resolves the stored incidents that a config change has left without state."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from stream.batches.alerts import Alert
from stream.config import Config
from stream.pipeline import Pipeline
from stream.state.changelog_reader import ChangelogReader
from stream.state.record_layout import RecordBytes, RecordLayout

_DROPPED_SUMMARY = "The device no longer belongs to its group."
_RESET_SUMMARY = "A config change reset the state of this incident."


def resolve_orphaned_incidents(
    reader: ChangelogReader, pipelines: Mapping[str | None, Pipeline], now: int
) -> list[Alert]:
    """Return a `resolved` alert for each open incident in `reader` that was not restored.

    Its device was dropped with its group, its channel was removed, or its state was reset.
    """
    alerts = [
        replace(alert, summary=_DROPPED_SUMMARY)
        for alert in _read_incidents(reader.select_dropped_devices())
    ]
    for (group, layout), devices in reader.group_devices().items():
        pipeline = pipelines[group]
        if pipeline.store.get_layout().describe_changes(layout):
            restored_alerts = pipeline.get_open_incidents(pipeline.find_slots(devices))
            restored_ids = {alert.id for alert in restored_alerts}
            alerts += [
                replace(alert, summary=_RESET_SUMMARY)
                for alert in _read_incidents(reader.select_devices(group, devices))
                if alert.id not in restored_ids
            ]
    return [replace(alert, event="resolved", time=max(now, alert.time)) for alert in alerts]


def _read_incidents(reader: ChangelogReader) -> Iterator[Alert]:
    """Yield an `opened` alert for each incident that is open in the records of `reader`."""
    for group, devices, records, layout in reader.iter_record_batches():
        pipeline = _load_records(devices, records, layout)
        for alert in pipeline.get_open_incidents(pipeline.find_slots(devices)):
            yield replace(alert, group=group, labels=dict(reader.get_labels((group, alert.device))))


def _load_records(devices: list[str], records: RecordBytes, layout: RecordLayout) -> Pipeline:
    """Return a pipeline that can list the incidents of `records`, but cannot score.

    The config that stored them is unknown, so compatibility keys are ignored. The shapes of the
    fields that hold incidents depend only on the channels.
    """
    settings = {
        "step": "1m",
        "channels": list(layout.channel_names),
        "model": {"context": 16},
        "forecast": {"members": ["seasonal"], "lookback": 16, "horizon": 1},
    }
    pipeline = Pipeline(Config.from_settings(settings))
    store, stored_groups = pipeline.store, layout.read_groups(records)
    slots = store.admit_devices(devices)
    for name in store.groups.keys() & stored_groups.keys():
        stored_fields = stored_groups[name].fields
        for field_name in store.groups[name].fields.keys() & stored_fields.keys():
            array, values = store.get_array(name, field_name), stored_fields[field_name].values
            if (array.shape[1:], array.dtype) == (values.shape[1:], values.dtype):
                array[slots] = values
    return pipeline
