import pytest

from testkit.workers import (
    FAULT_STEPS,
    prepare_config,
    run_worker_to_end,
    send_fleet_rows,
    write_config_file,
)

ROW_COUNT = FAULT_STEPS.stop + 120


@pytest.fixture(scope="package")
def config(broker, fleet, version):
    """The config of a pipeline that has scored a fleet in which one fault came and went."""
    config = prepare_config(broker, fleet)
    send_fleet_rows(broker, config, fleet, 0, ROW_COUNT)
    run_worker_to_end(config, version)
    return config


@pytest.fixture
def config_file(config, tmp_path):
    return write_config_file(config, tmp_path)
