import numpy as np
import pytest
from kafka import TopicPartition

from stream.errors import UserError
from testkit.workers import prepare_all_topics, prepare_config, run_worker_to_end, send_fleet_rows

pytestmark = pytest.mark.service


def test_changed_shard_count_is_rejected(broker, fleet):
    config = prepare_config(broker, fleet)
    send_fleet_rows(broker, config, fleet, 0, 3)
    run_worker_to_end(config)
    resharded_config = config.with_overrides({"kafka": {"partitions": 4}})
    with pytest.raises(UserError, match="has 3 partitions, expected 4"):
        prepare_all_topics(resharded_config)
    with broker.create_admin_client() as admin:
        admin.create_partitions({f"{config.name}.{kind}": 4 for kind in ("state", "routed")})
    with pytest.raises(UserError, match="stored in 3 shards"):
        run_worker_to_end(resharded_config)


def test_state_is_restored_without_checkpoint(broker, fleet):
    config = prepare_config(broker, fleet)
    for start_step in range(0, 40, 10):
        send_fleet_rows(broker, config, fleet, start_step, start_step + 10)
        before = run_worker_to_end(config).pipeline.store
    with broker.create_admin_client() as admin:
        partitions = [TopicPartition(f"{config.name}.routed", shard) for shard in range(3)]
        admin.delete_group_offsets(config.name, partitions)
    after = run_worker_to_end(config).pipeline.store
    records = [store.export_records(store.find_slots(fleet.devices)) for store in (before, after)]
    assert np.array_equal(*records)
