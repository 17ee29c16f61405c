"""Alternative implementations beside sensorcast: 7 channels, context and horizon 96, one core.

python -m benchmarks.peers [--data DIR] [--only speed|accuracy]

The loops use the same tuned kafka-python clients as sensorcast, but make no bands, keep no state in
Kafka and use no transactions. Accuracy is on ETTh1, and needs --data. HalfSpaceTrees' accuracy is
in `benchmarks.detection`.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import polars as pl
import torch
from kafka import TopicPartition
from neuralforecast import NeuralForecast
from neuralforecast.models import PatchTST
from river import anomaly, linear_model, optim, preprocessing, time_series

from benchmarks.card_speed import measure_plain_rate, measure_rate
from benchmarks.fleet import PERIOD_STEPS, BenchmarkFleet
from benchmarks.kafka import get_plain_architecture, measure_worker_rates
from benchmarks.protocols import ETT_ROW_COUNT, NETWORK_ONLY, PAPER_PROTOCOL, evaluate_ett
from stream.kafka import clients
from stream.process.thread_limits import limit_to_one_thread
from testkit.broker import Broker
from testkit.plain_card import PlainCard

CHANNELS, CONTEXT, HORIZON = 7, 96, 96
#: A loop's cost per row doesn't depend on the fleet's size, and warming river up is slow.
LOOP_DEVICE_COUNT = 10


def make_snarimax(period):
    """The best of ten settings on ETTh1's validation rows. Most diverge at river's default rate."""
    regression = linear_model.LinearRegression(optim.SGD(2e-4), intercept_lr=2e-4)
    regressor = preprocessing.StandardScaler() | regression
    return time_series.SNARIMAX(p=1, d=0, q=0, m=period, sd=1, sq=1, regressor=regressor)


class RiverDevice:
    """SNARIMAX for each channel, and HalfSpaceTrees over all of them."""

    def __init__(self):
        self.forecasters = defaultdict(partial(make_snarimax, PERIOD_STEPS))
        self.detector = preprocessing.MinMaxScaler() | anomaly.HalfSpaceTrees(seed=0)

    def learn_reading(self, reading):
        self.detector.learn_one(reading)
        for name, value in reading.items():
            self.forecasters[name].learn_one(value)

    def process_reading(self, reading):
        score = self.detector.score_one(reading)
        self.learn_reading(reading)
        return score, {name: model.forecast(HORIZON) for name, model in self.forecasters.items()}


class CardDevice:
    """One pass of the plain network for each message. Its score is the error one step ahead."""

    def __init__(self, network):
        self.network, self.window, self.expected = network, deque(maxlen=CONTEXT), 0.0

    def learn_reading(self, reading):
        self.window.append(list(reading.values()))

    def process_reading(self, reading):
        self.learn_reading(reading)
        window = np.array(self.window, np.float32).T
        with torch.inference_mode():
            forecast = self.network(torch.from_numpy(window)[None])[0].numpy()
        score, self.expected = np.abs(window[:, -1] - self.expected).mean(), forecast[:, 0]
        return float(score), dict(zip(reading, forecast, strict=True))


def measure_loop_rate(fleet, make_device, steps):
    """Return the rows per CPU second of a loop that processes one message at a time."""
    devices, config = defaultdict(make_device), fleet.config
    for line in (
        fleet.generate_frame(-300, 0, fleet.device_count).drop("time").iter_rows(named=True)
    ):
        devices[line.pop("device")].learn_reading(line)
    encode_json = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
    with clients.create_consumer(config) as consumer, clients.create_producer(config) as producer:
        partitions = [
            TopicPartition(fleet.topic, n) for n in consumer.partitions_for_topic(fleet.topic)
        ]
        consumer.assign(partitions)
        for partition, end in consumer.end_offsets(partitions).items():
            consumer.seek(partition, end)
        row_count = remaining_count = fleet.send_steps(steps)
        start_time = time.process_time()
        while remaining_count:
            for records in consumer.poll(100).values():
                for record in records:
                    line = orjson.loads(record.value)
                    header = {name: line.pop(name) for name in ("device", "time")}
                    outputs = devices[header["device"]].process_reading(line)
                    for topic, output in zip(("scores", "forecasts"), outputs, strict=True):
                        producer.send(
                            f"peer.{topic}", encode_json(header | {topic: output}), record.key
                        )
                remaining_count -= len(records)
        producer.flush()
        return row_count / (time.process_time() - start_time)


def make_patch_tst(steps):
    """Return PatchTST with its paper's architecture for ETTh1."""
    size = {"hidden_size": 16, "n_heads": 4, "linear_hidden_size": 128, "dropout": 0.3}
    training = {"max_steps": steps, "learning_rate": 1e-3, "windows_batch_size": 256}
    training["num_lr_decays"] = 2
    logging_options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    model = PatchTST(
        HORIZON,
        CONTEXT,
        valid_batch_size=1024,
        accelerator="cpu",
        **size,
        **training,
        **logging_options,
    )
    return NeuralForecast([model], freq=1)


def to_long_frame(series):
    """Return `series` [series, row] in NeuralForecast's long format."""
    number, row = np.indices(series.shape).reshape(2, -1)
    return pl.DataFrame({"unique_id": number, "ds": row, "y": series.ravel()})


def measure_patch_tst_rate(devices=1000):
    """Return the windows per CPU second of one fleet-wide `predict`, without Kafka or scores."""
    random, forecaster = np.random.default_rng(0), make_patch_tst(steps=1)
    forecaster.fit(to_long_frame(random.normal(size=(CHANNELS, 4 * CONTEXT))))
    windows = to_long_frame(random.normal(size=(devices * CHANNELS, CONTEXT)))
    return measure_rate(partial(forecaster.predict, windows), devices)


def compare_speed():
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Broker(temporary_directory, heap_size="1g") as broker,
    ):
        for topic in ("peer.scores", "peer.forecasts"):
            broker.create_topic(topic, 6)
        fleet, small_fleet = BenchmarkFleet(broker), BenchmarkFleet(broker, LOOP_DEVICE_COUNT)
        architecture = get_plain_architecture(fleet.version)
        rates = {
            "sensorcast, Kafka to Kafka": measure_worker_rates(fleet, 50_000)[0],
            "river loop": measure_loop_rate(small_fleet, RiverDevice, 40),
            "plain CARD loop": measure_loop_rate(
                small_fleet, partial(CardDevice, PlainCard(architecture).eval()), 200
            ),
            "PatchTST `predict`, no Kafka": measure_patch_tst_rate(),
            "plain CARD's bare forward pass": measure_plain_rate(architecture),
        }
    sensorcast_rate = next(iter(rates.values()))
    for name, rate in rates.items():
        print(
            f"{name:32} {rate:8,.0f} rows/s; sensorcast is {sensorcast_rate / rate:5.1f}x",
            flush=True,
        )


def compute_river_errors(series):
    errors = []
    for values in series:
        model = make_snarimax(period=24)
        for row, value in enumerate(values[:-HORIZON].tolist(), 1):
            model.learn_one(value)
            if row >= PAPER_PROTOCOL.train_rows:
                errors.append(model.forecast(HORIZON) - values[row : row + HORIZON])
    return np.array(errors)


def compute_patch_tst_errors(series, steps=1000):
    sizes = {
        "val_size": PAPER_PROTOCOL.train_rows - PAPER_PROTOCOL.scale_rows,
        "test_size": ETT_ROW_COUNT - PAPER_PROTOCOL.train_rows,
    }
    lines = make_patch_tst(steps).cross_validation(to_long_frame(series), n_windows=None, **sizes)
    return (lines["PatchTST"] - lines["y"]).to_numpy()


def compare_accuracy(data):
    series = pl.read_csv(data / "ett/ETTh1.csv").drop("date").to_numpy()[:ETT_ROW_COUNT].T
    training = series[:, : PAPER_PROTOCOL.scale_rows]
    series = (series - training.mean(1, keepdims=True)) / training.std(1, keepdims=True)
    print("ETTh1, 96 ahead, MSE/MAE")
    for name, compute_errors in (
        ("river SNARIMAX", compute_river_errors),
        ("PatchTST", compute_patch_tst_errors),
    ):
        errors = compute_errors(series)
        print(f"{name:32} {np.square(errors).mean():.3f}/{np.abs(errors).mean():.3f}", flush=True)
    for name, settings in ("CARD alone, as in the loop", NETWORK_ONLY), ("sensorcast", {}):
        print(
            f"{name:32} {evaluate_ett(data, 'ETTh1', PAPER_PROTOCOL, HORIZON, settings)}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the directory of public data sets")
    parser.add_argument("--only", choices=["speed", "accuracy"])
    options = parser.parse_args()
    if options.only == "accuracy" and not options.data:
        parser.error("accuracy needs --data")
    limit_to_one_thread()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    if options.only != "accuracy":
        compare_speed()
    if options.only != "speed" and options.data:
        compare_accuracy(options.data)


if __name__ == "__main__":
    main()
