import json

import numpy as np

from stream.config import Config
from stream.sources.simulator import CHANNELS, TEMPERATURE, PumpSimulator, make_recurring_faults


def test_values_depend_only_on_seed_pump_and_step():
    full_range = PumpSimulator(5).generate_rows(0, 100)[2].reshape(100, 5, -1)
    assert np.array_equal(
        PumpSimulator(3).generate_rows(40, 60)[2].reshape(20, 3, -1), full_range[40:60, :3]
    )
    assert not np.array_equal(
        PumpSimulator(5, seed=1).generate_rows(0, 100)[2].reshape(full_range.shape), full_range
    )


def test_labels_mark_exactly_the_rows_that_faults_change():
    faulty = PumpSimulator(8, faults=make_recurring_faults(8, start_step=100))
    changed = (faulty.generate_rows(0, 900)[2] != PumpSimulator(8).generate_rows(0, 900)[2]).any(1)
    assert changed.any()
    assert np.array_equal(changed, faulty.generate_labels(0, 900))


def test_drift_raises_all_temperatures_and_is_unlabelled():
    drifting = PumpSimulator(3, drift_start_step=100)
    difference = (
        drifting.generate_rows(0, 300)[2] - PumpSimulator(3).generate_rows(0, 300)[2]
    ).reshape(300, 3, -1)
    assert not difference[:100].any()
    assert (difference[-1, :, TEMPERATURE] > 1).all()
    assert not drifting.generate_labels(0, 300).any()


def test_messages_match_readings():
    simulator = PumpSimulator(2)
    keys, values = simulator.generate_messages(7, 8)
    readings, last_message = simulator.generate_readings(7, 8), json.loads(values[-1])
    assert keys == [b"pump-01", b"pump-02"]
    assert (last_message["device"], last_message["time"]) == ("pump-02", readings.time[-1])
    assert [last_message[channel] for channel in CHANNELS] == readings.value[
        readings.device_index == 1
    ].tolist()
    assert Config.from_settings(simulator.get_settings()).channel_names == list(CHANNELS)
