"""Produce simulated pump readings to a config's input topic in real time: python feed.py CONFIG

If the topic is empty, history is produced first, so that the worker can train a model immediately.
"""

import itertools
import sys
import time

from kafka import TopicPartition

from stream.config import Config, load_config
from stream.kafka.clients import create_consumer, create_producer
from stream.sources.simulator import PumpSimulator, make_recurring_faults

PUMP_COUNT, HISTORY_STEPS = 12, 1000


def is_topic_empty(config: Config, topic: str) -> bool:
    with create_consumer(config) as consumer:
        partitions = [
            TopicPartition(topic, index) for index in consumer.partitions_for_topic(topic)
        ]
        return not any(consumer.end_offsets(partitions).values())


def produce_readings(config: Config) -> None:
    topic, step_ms = config.input.topics[0], config.step_ms
    # Steps are counted from the epoch, so that a restart continues the same simulated series.
    current_step = int(time.time() * 1000) // step_ms
    faults = make_recurring_faults(PUMP_COUNT, start_step=current_step + 60)
    simulator = PumpSimulator(PUMP_COUNT, start_time=0, step_ms=step_ms, faults=faults)
    with create_producer(config) as producer:
        for step in itertools.count(current_step - HISTORY_STEPS * is_topic_empty(config, topic)):
            time.sleep(max(step * step_ms / 1000 - time.time(), 0))
            for key, value in zip(*simulator.generate_messages(step, step + 1), strict=True):
                producer.send(topic, value, key)
            producer.flush()


if __name__ == "__main__":
    produce_readings(load_config(sys.argv[1]))
