"""The speed benchmarks in one run, as `make bench` does. Each has a process of its own.

python -m benchmarks [--data DIR] [PART ...]

Run it on an idle machine. The first run also compiles each network.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

#: One axis at a time, from 7 channels, 1,000 devices and context 96.
SCALING_AXES = {"channels": (1, 50, 300), "devices": (1, 100_000), "context": (8192,)}
PARTS = {
    "card": ["card_speed"],
    "informer": ["informer_speed"],
    "engine": ["engine_speed", "online_speed"],
    "kafka": ["kafka", "kafka --rate-only --horizon 24", "kafka --rate-only --learning"],
    "groups": ["groups"],
    "scaling": [
        f"kafka --rate-only --{axis} {value}"
        for axis, values in SCALING_AXES.items()
        for value in values
    ],
    "recovery": ["recovery restore"],
    "peers": ["peers"],
    "edges": ["decoding", "files", "scrape"],
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, help="public data sets, for the peers' accuracy")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"Unknown PART {', '.join(unknown)}: expected one of {', '.join(PARTS)}.")
    thread_limits = dict.fromkeys(
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"], "1"
    )
    failed = []
    for arguments in (arguments for part in options.parts or PARTS for arguments in PARTS[part]):
        command = f"benchmarks.{arguments}".split()
        if arguments == "peers" and options.data:
            command += ["--data", str(options.data)]
        print(f"\n$ python -m {' '.join(command)}", flush=True)
        if subprocess.run(
            [sys.executable, "-m", *command], env=os.environ | thread_limits
        ).returncode:
            failed.append(arguments)
    if failed:
        sys.exit(f"\nfailed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
