from pathlib import Path

import numpy as np
import pytest

from stream.batches.readings import Rows
from stream.batches.scores import ScoreStatus
from stream.config import Config
from stream.detection.detector import AnomalyDetector
from stream.migrations.device_state_detection import migrate_detection_v1
from stream.migrations.device_state_document import StoredField, StoredGroup
from stream.state.store import StateStore
from tests.detection.generators import compute_power_curve, make_turbine
from tests.detection.harness import MONDAY

STORED = np.load(Path(__file__).parent / "release_1" / "detector-state.npz")
OUTAGE, SHIFT = slice(3000, 3264), slice(1500, 2700)


def migrate_stored_state(input_name):
    """Return the migrated document, as if the stored input channel had been named `input_name`."""
    document = {
        group: StoredGroup(
            str(STORED[group]).replace("'wind'", repr(input_name)),
            {
                name.partition(".")[2]: StoredField(STORED[name])
                for name in STORED
                if name.startswith(f"{group}.")
            },
            ("power", input_name, "temp"),
        )
        for group in ("detection", "relations")
    }
    migrate_detection_v1(document)
    return document


def create_detector(input_name):
    channels = {"power": {}, input_name: {"input_only": True}, "temp": {}}
    config = Config.from_settings({"step": "10m", "channels": channels})
    store = StateStore(config)
    return store, AnomalyDetector(config, store)


@pytest.mark.parametrize("input_name", ["wind", "first", "muted_until", "a, dtype("])
def test_version_1_keys_migrate_to_declared_keys(input_name):
    store, _ = create_detector(input_name)
    declared_keys = {field.group: field.compatibility_key for field in store.get_layout().fields}
    del declared_keys["regression"]
    document = migrate_stored_state(input_name)
    del declared_keys["feedback"]
    assert {name: group.compatibility_key for name, group in document.items()} == declared_keys


def test_migrated_device_keeps_its_lasting_incident_and_response_curve():
    store, detector = create_detector("wind")
    slots = store.admit_devices(["d0"])
    for name, group in migrate_stored_state("wind").items():
        for field_name, field in group.fields.items():
            store.get_array(name, field_name)[slots] = field.values
    (incident,) = detector.get_open_incidents(slots)
    assert incident.id == STORED["incident_id"] and incident.lasting
    assert incident.channels[0].channel == "temp"

    temperature = 50 + np.random.default_rng(5).standard_normal(4000)
    temperature[SHIFT] += 20
    values = np.column_stack([make_turbine(0, OUTAGE)[:, :2], temperature])
    slots, times = np.repeat(slots, 4000), MONDAY + 600_000 * np.arange(4000)
    rows = Rows(slots, store.device_names[slots], times, values, np.zeros(values.shape, bool))
    scores, alerts = detector.score_rows(rows[2500:3100])
    assert (scores.status == ScoreStatus.OK).all() and (scores.score[:200] < 1).all()
    resolved, opened = alerts
    assert (resolved.event, resolved.id) == ("resolved", incident.id)
    assert times[SHIFT.stop] < resolved.time < opened.time <= times[OUTAGE.start + 5]
    curve = compute_power_curve(values[3000:3100, 1])
    assert np.median(scores.channel_expected[500:, 0] / curve) == pytest.approx(0.95, abs=0.1)


def test_feed_group_is_renamed():
    field = StoredField(np.zeros(1))
    document = {"feed": StoredGroup("", {"gap": field, "silent_since": field}, ())}
    migrate_detection_v1(document)
    assert list(document) == ["sensor_health"]
    assert list(document["sensor_health"].fields) == ["mean_interval", "silent_since"]
