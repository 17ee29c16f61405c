"""Injects seeded faults into two to four workers on a real broker, and checks exactly-once output.

python -m benchmarks.faults [--faults 50] [--seed 0] [--mode pinned|learning]

`pinned` compares every committed message with those of a run without faults. `learning` enables
fine-tuning and operator commands, and checks that each row is output once and that each incident
has a valid sequence of events. Both check correctness and measure no time.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from stream.process.thread_limits import limit_to_one_thread
from testkit.broker import Broker
from testkit.fault_injection import FAULT_WEIGHTS, run_fault_sequence


def print_progress(number, fault):
    print(f"{time.strftime('%H:%M:%S')} fault {number}: {fault}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", choices=["pinned", "learning"], action="append")
    parser.add_argument("--logs", type=Path, help="a new directory for the workers' logs")
    parser.add_argument("--session-timeout", default="3s", help="raise it on a loaded machine")
    options = parser.parse_args()
    # The reference run must match the workers: a multithreaded sum differs in its last digit.
    limit_to_one_thread()
    rng, kinds = random.Random(options.seed), list(FAULT_WEIGHTS)
    faults = kinds + rng.choices(kinds, FAULT_WEIGHTS.values(), k=options.faults - len(kinds))
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as data_directory, Broker(data_directory) as broker:
        for mode in options.mode or ["pinned", "learning"]:
            directory = (options.logs or Path(data_directory)) / mode
            directory.mkdir(parents=True)
            counts = run_fault_sequence(
                broker,
                directory,
                faults,
                options.seed,
                mode == "learning",
                print_progress,
                options.session_timeout,
            )
            print(f"{mode}: passed {len(faults)} faults: {counts}", flush=True)


if __name__ == "__main__":
    main()
