"""The ensemble forecast with default settings: ETT 96 ahead, and online learning.

python -m benchmarks.forecasting --data DIR [--only ett|online]
"""

from benchmarks.protocols import (
    ONLINE_PROTOCOL,
    PAPER_PROTOCOL,
    evaluate_ett,
    run_sections,
)


def format_coverage(summary):
    return "coverage {first_lead:.1%} and {last_lead:.1%}".format(**summary["coverage"])


def print_ett_errors(data_directory):
    for name in ("ETTh1", "ETTh2"):
        result = evaluate_ett(data_directory, name, PAPER_PROTOCOL, 96)
        print(
            f"{name}, 96 ahead: {result.mse:.4f}/{result.mae:.4f}, "
            f"{format_coverage(result.summary)}",
            flush=True,
        )


def print_online_errors(data_directory):
    for horizon in (1, 24, 48):
        result = evaluate_ett(data_directory, "ETTh2", ONLINE_PROTOCOL, horizon)
        print(
            f"ETTh2 online, {horizon} ahead: MSE {result.mse:.3f}, "
            f"{format_coverage(result.summary)}",
            flush=True,
        )


if __name__ == "__main__":
    SECTIONS = {
        "ett": print_ett_errors,
        "online": print_online_errors,
    }
    run_sections(__doc__, SECTIONS)
