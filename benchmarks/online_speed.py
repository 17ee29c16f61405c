"""CPU time of one `OnlinePipeline.update` call with one row, beside the plain CARD forward pass.

python -m benchmarks.online_speed [--rows 3000]
"""

import argparse
import time

import numpy as np

from benchmarks.card_speed import measure_plain_rate
from stream import api
from stream.models.base import Architecture

CHANNEL_COUNT, WARM_UP_ROW_COUNT = 7, 600


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=3000)
    row_count = parser.parse_args().rows
    names = [f"c{index}" for index in range(CHANNEL_COUNT)]
    pipeline = api.OnlinePipeline({"step": "1m", "channels": names})
    random, seconds = np.random.default_rng(0), []
    for index in range(WARM_UP_ROW_COUNT + row_count):
        values = np.sin(index / 20 + np.arange(CHANNEL_COUNT)) + random.normal(0, 0.1, len(names))
        row = dict(zip(names, values.tolist(), strict=True), time=1_767_225_600 + 60 * index)
        start = time.process_time()
        pipeline.update(row)
        seconds.append(time.process_time() - start)
    milliseconds = 1000 * np.array(seconds[WARM_UP_ROW_COUNT:])
    plain_rate = measure_plain_rate(Architecture(channels=CHANNEL_COUNT, context=96, horizon=96))
    for name, value in (("median", np.median(milliseconds)), ("mean", milliseconds.mean())):
        print(f"{name}: {value:.2f} ms a call, {value * plain_rate / 1000:.1f} plain windows")


if __name__ == "__main__":
    main()
