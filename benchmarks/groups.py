"""The CPU cost of a row with twenty groups, relative to one group of the same total size.

python -m benchmarks.groups [--devices 1000] [--groups 20] [--rows 100000] [--rounds 3]

Both deployments read the same simulated fleet from a backlog on a real broker, Kafka to Kafka. They
differ only in `groups`: each group matches one value of a label, and has its own copy of the model.
The two workers take turns, and the best round of each counts.
"""

import argparse
import copy
import tempfile

import polars as pl

from benchmarks.fleet import BenchmarkFleet
from benchmarks.kafka import measure_worker_rates
from stream.process.thread_limits import limit_to_one_thread
from testkit.broker import Broker


class LabelledFleet(BenchmarkFleet):
    """Consecutive devices have different values of the label `kind`."""

    def __init__(self, broker, kind_count, **settings):
        self._kind_count = kind_count
        super().__init__(broker, input={"labels": ["kind"]}, **settings)

    def generate_frame(self, start_step, end_step, device_count):
        number = pl.col("device").str.tail(6).cast(int) % self._kind_count
        frame = super().generate_frame(start_step, end_step, device_count)
        return frame.with_columns(kind=pl.format("kind-{}", number))

    def copy_deployment(self, broker, has_groups):
        """Return this fleet on new topics, and with one group for each kind if `has_groups`."""
        fleet, names = copy.copy(self), broker.make_config()
        kinds = [f"kind-{number}" for number in range(self._kind_count)]
        fleet.config = self.config.with_overrides(
            {
                "name": names.name,
                "input": {"topics": names.input.topics},
                "groups": {kind: {"match": {"kind": kind}} for kind in kinds if has_groups},
            }
        )
        fleet.topic = names.input.topics[0]
        broker.create_topic(fleet.topic, 6)
        return fleet


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.groups", description=__doc__.splitlines()[0]
    )
    for name, default in {"devices": 1000, "groups": 20, "rows": 100_000, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    limit_to_one_thread()
    rates = {False: [], True: []}
    with tempfile.TemporaryDirectory() as directory, Broker(directory, heap_size="1g") as broker:
        fleet = LabelledFleet(broker, options.groups, device_count=options.devices)
        for _ in range(options.rounds):
            for has_groups, measured in rates.items():
                deployment = fleet.copy_deployment(broker, has_groups)
                measured.append(measure_worker_rates(deployment, options.rows)[0])
    single, grouped = (1e6 / max(measured) for measured in rates.values())
    print(f"1 group: {single:.1f} µs of CPU per row")
    print(f"{options.groups} groups: {grouped:.1f} µs, or {grouped / single - 1:+.0%}")


if __name__ == "__main__":
    main()
